PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

PEERS := $(VENV)/peers

.PHONY: demo test lint calibration bench

demo: $(VENV)/.examples
	$(BIN)/python models/nhefs.py

test: $(VENV)/.dev
	$(BIN)/python -m pytest -n auto --dist worksteal

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

calibration: $(VENV)/.examples
	$(BIN)/python benchmarks/calibration.py

bench: $(VENV)/.examples $(PEERS)/installed
	$(BIN)/python -m benchmarks.run $(PEERS)/bin/python $(SECTIONS)

$(PEERS)/installed: benchmarks/requirements.txt
	test -x $(PEERS)/bin/python || $(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/python -m pip install --quiet -r $<
	touch $@

# Each extra in pyproject.toml has a stamp, which is older than the files when they change.
$(VENV)/.%: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet -c constraints.txt -e ".[$*]"
	touch $@
