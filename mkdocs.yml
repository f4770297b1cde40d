site_name: cfpp
site_description: Counterfactuals from an ordinary Pyro model
theme: { name: readthedocs, highlightjs: false, navigation_depth: 3 }
extra_css: [style.css]
use_directory_urls: false  # so that the pages open from a folder, with no server
hooks: [site_hooks/pages.py]
markdown_extensions:
  - pymdownx.highlight: { noclasses: true }
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }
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
            extensions: [site_hooks/shared_descriptions.py]
            docstring_options: { warn_unknown_params: false, warn_missing_types: false }
            show_root_heading: true
            show_source: false
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            filters: ["!^_", "^__getitem__$"]
nav:
  - Start: [index.md, tutorial.md, coming-from.md]
  - Build a model: [formulas.md, flexible.md, models.md, discovery.md, pyro.md]
  - Describe the data:
      [data.md, sampling.md, groups.md, time.md, survival.md, series.md, dynamics.md, large.md]
  - Ask a question:
      [effects.md, abduction.md, worlds.md, mediation.md, compliers.md, spillover.md, why.md,
       decisions.md, recourse.md, own-estimand.md]
  - Check and keep the answer: [fitting.md, checks.md, graphs.md, sensitivity.md, saving.md]
  - Examples: [case-studies.md]
  - Concepts: [concepts.md, noise.md]
  - Reference:
      [reference.md, formula-language.md, model-rules.md, table-rules.md, limits.md, methods.md,
       performance.md, accuracy.md, compiler.md, architecture.md]
not_in_nav: |
  /notebooks/
  /models/
