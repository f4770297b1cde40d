PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

PEERS := $(VENV)/peers
SPECIALISTS := $(VENV)/specialists
LONGITUDINAL := $(VENV)/longitudinal
SECTIONS ?= nuts breadth bundled textbook svi replay families interactive scaling million formulas long why
TIMINGS = $(filter-out formulas long why,$(SECTIONS))
FORMULAS = $(filter formulas,$(SECTIONS))
LONG = $(filter long,$(SECTIONS))
WHY = $(filter why,$(SECTIONS))

QUICK := test_layers.py graph handlers structure noise estimands/test_effects.py \
	inference/test_fitting.py formulas/test_refusals.py over_time/test_plans.py checks/test_verdicts.py
VERSIONED := storage compiling/test_compiling.py compiling/test_compiled_models.py structure \
	runtime/test_snapshot.py estimands/test_effects.py inference/test_fitting.py
NEWEST := $(abspath $(VENV))/newest

.PHONY: demo quick test lint docs installed newest calibration accuracy bench

demo: $(VENV)/.examples
	$(BIN)/python models/nhefs.py

quick: $(VENV)/.dev
	$(BIN)/python -m pytest -n auto --dist worksteal $(addprefix tests/,$(QUICK))

test: $(VENV)/.dev
	$(BIN)/python -m pytest -n auto --dist worksteal

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/.dev
	$(BIN)/mkdocs build --quiet

installed: $(VENV)/.dev
	rm -rf build dist
	$(BIN)/python -m pip wheel --quiet --no-deps --wheel-dir dist .
	$(BIN)/python -m pip install --quiet --no-deps --target dist/unpacked dist/*.whl
	test -f dist/unpacked/cfpp/py.typed
	PYTHONPATH=$(CURDIR)/dist/unpacked $(BIN)/python tests/readme.py $(CURDIR)/dist/unpacked

newest: $(NEWEST)/bin/python
	$< -m pip uninstall --quiet --yes pyro-cfpp
	$< -m pip install --quiet "pyro-cfpp[examples] @ git+file://$(CURDIR)"
	$< tests/readme.py $(NEWEST)
	$< -m pip install --quiet pytest pytest-xdist
	$< -m pytest -n auto --dist worksteal $(addprefix tests/,$(VERSIONED))

$(NEWEST)/bin/python:
	micromamba create --quiet --yes --prefix $(NEWEST) --override-channels --channel conda-forge \
		python=3.13 "pytorch-cpu>=2.13,<2.16" pip

calibration: $(VENV)/.examples
	$(BIN)/python -m benchmarks.calibration

accuracy: $(VENV)/.examples $(SPECIALISTS)/installed
	$(BIN)/python -m benchmarks.accuracy $(SPECIALISTS)/bin/python

bench: $(VENV)/.examples $(if $(TIMINGS),$(PEERS)/installed) $(if $(WHY),$(SPECIALISTS)/installed) \
		$(if $(LONG),$(LONGITUDINAL)/installed)
	$(if $(TIMINGS),$(BIN)/python -m benchmarks.run $(PEERS)/bin/python $(TIMINGS))
	$(if $(FORMULAS),$(BIN)/python -m benchmarks.formula_speed)
	$(if $(LONG),$(BIN)/python -m benchmarks.long_tables $(LONGITUDINAL)/bin/python)
	$(if $(WHY),$(BIN)/python -m benchmarks.root_causes $(SPECIALISTS)/bin/python)

$(PEERS)/installed: benchmarks/requirements.txt
$(SPECIALISTS)/installed: benchmarks/specialists.txt
$(LONGITUDINAL)/installed: benchmarks/longitudinal.txt
$(PEERS)/installed $(SPECIALISTS)/installed $(LONGITUDINAL)/installed:
	test -x $(@D)/bin/python || $(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet -r $^
	touch $@

# Each extra in pyproject.toml has a stamp, which is older than the files when they change.
$(VENV)/.%: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet -c constraints.txt -e ".[$*]"
	touch $@
