PYTHON ?= python$(file < .python-version)
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadgroup --no-loadscope-reorder
EXECUTED := $(addprefix build/,$(wildcard notebooks/*.ipynb))

.PHONY: quickstart test test-quick test-shapes lint format docs
.PRECIOUS: $(VENV)/.has-%
.NOTPARALLEL: # The notebooks share one work folder.

quickstart: $(VENV)/.has-quickstart
	$(BIN)/unistream quickstart --workdir runs/quickstart

# Where there is a GPU, the tests that need no simulated devices then run again on it.
test: lint
	JAX_PLATFORMS=cpu $(PYTEST)
	if [ -e /dev/nvidiactl ]; then JAX_PLATFORMS=cuda,cpu $(PYTEST) -m 'not cpu'; fi

test-quick: $(VENV)/.has-dev
	JAX_PLATFORMS=cpu $(PYTEST) -m 'not slow'

test-shapes: $(VENV)/.has-dev
	JAX_PLATFORMS=cpu $(PYTEST) tests/test_shapes.py

lint: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.has-dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

docs: $(VENV)/.has-docs $(EXECUTED)
	PATH="$(abspath $(BIN)):$$PATH" NO_MKDOCS_2_WARNING=1 mkdocs build --strict

build/notebooks/%.ipynb: notebooks/%.ipynb experiments/smoke.py $(shell find unistream_jax -name '*.py*' -not -name '*.pyc') | $(VENV)/.has-docs
	mkdir -p $(@D)
	JAX_PLATFORMS=cpu $(BIN)/jupyter-execute --output ../$@ $<

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 14))' || { echo 'Python 3.14 is needed; name one with PYTHON='; exit 1; }
	$(PYTHON) -m venv $(VENV)

# Installs the project with one extra.
$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@
