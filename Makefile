PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
LOWEST := .venv-lowest
SMOKE_TESTS := tests/test_extending.py tests/test_examples.py tests/training/test_ema.py tests/test_compatibility.py
ANY_PYTHON := $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON))
PIP := $(BIN)/python -m pip install --constraint constraints.txt

.PHONY: train qualify wheels test test-long test-gpu test-slow test-extras test-vision test-lowest lint format

train: $(VENV)/.installed
	$(BIN)/python -m sft_app train +experiment=code_sft $(value ARGS)

# Needs no network: what this Python lacks comes from the folder that `make wheels` made on another machine.
qualify:
	$(ANY_PYTHON) -m qualify $(value ARGS)

wheels:
	$(ANY_PYTHON) -m qualify.wheels $(value ARGS)

test: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -n 2 --dist loadfile $(value ARGS)

test-long: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -n 2 --dist loadfile -m "long and not slow and not torchvision" $(value ARGS)

test-gpu: $(VENV)/.installed-dev
	$(BIN)/python -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'No CUDA device was found.')"
	$(BIN)/python -m pytest -m gpu $(value ARGS)

test-slow: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -m slow $(value ARGS)

# `make test` does without these extras. MLflow's server conflicts with constraints.txt, so this takes its client.
test-extras: $(VENV)/.installed-dev
	$(PIP) --editable ".[8bit,float8,deepspeed]" mlflow-skinny alembic sqlalchemy
	$(BIN)/python -c "import deepspeed, mlflow, torchao"
	$(BIN)/python -m pytest -n 2 --dist loadfile -m extras $(value ARGS)

# PyPI's torchvision does not import beside a CPU build of torch, so only these tests see it.
test-vision: $(VENV)/.installed-dev
	test -d $(VENV)/torchvision || $(PIP) --no-deps --target $(VENV)/torchvision torchvision
	PYTHONPATH=$(VENV)/torchvision $(BIN)/python -m pytest -n 2 -m torchvision $(value ARGS)

test-lowest:
	$(PYTHON) -m venv $(LOWEST)
	$(PYTHON) tests/lowest.py > $(LOWEST)/lowest.txt
	$(LOWEST)/bin/python -m pip install --no-compile --requirement $(LOWEST)/lowest.txt --editable . pytest
	$(LOWEST)/bin/python -m pytest $(SMOKE_TESTS) $(value ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/mypy

format: $(VENV)/.installed-dev
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

$(BIN)/python:
	@$(PYTHON) -c "import sys; sys.exit(0 if sys.version_info >= (3, 11) else 'Python 3.11 or later is needed: make PYTHON=python3.11')"
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) --editable .
	touch $@

$(VENV)/.installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) --editable ".[dev]"
	touch $(VENV)/.installed $@
