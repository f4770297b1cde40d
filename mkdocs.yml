site_name: cfpp
site_description: Counterfactuals from an ordinary Pyro model
theme: readthedocs
strict: true
validation:
  omitted_files: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            docstring_options: { warn_unknown_params: false, warn_missing_types: false }
            show_root_heading: true
            show_source: false
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            filters: ["!^_", "^__getitem__$"]
nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - How to:
      - Write formulas: formulas.md
      - Start from a graph: flexible.md
      - Write a model: models.md
      - Pass data: data.md
      - Say how it was sampled: sampling.md
      - Model groups: groups.md
      - Use a long table: time.md
      - Study one series, or a few: series.md
      - Fit: fitting.md
      - Abduct: abduction.md
      - Intervene: worlds.md
      - Estimate effects: effects.md
      - Ask other questions: questions.md
      - Explain an outcome: why.md
      - Decide what to do: decisions.md
      - Check a fit: checks.md
      - Use the graph: graphs.md
      - Save a fit: saving.md
      - Work beyond memory: large.md
      - Use plain Pyro: pyro.md
  - Understand:
      - Concepts: concepts.md
      - Noise and couplings: noise.md
      - Coming from other tools: coming-from.md
      - Case studies: case-studies.md
  - Reference:
      - API: reference.md
      - Limits: limits.md
      - Performance: performance.md
      - Accuracy: accuracy.md
      - The compiler: compiler.md
      - Architecture: architecture.md
