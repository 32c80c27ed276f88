PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
LOWEST_VENV ?= .venv-lowest
NEWEST_VENV ?= .venv-newest
KIT ?= gpu-kit
OUT ?= out
EXTRAS := test,dev,mlflow,onnx,optuna,parquet,ray,slurm,tensorboard,timm,wandb

# Setup leaves the compiling to each module's first import, so the bytecode must be kept.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo test test-slow lint docs lowest newest windows benchmarks gpu-kit gpu-check

setup: $(VENV)/.installed

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml plugins/gpurun-transformers/pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[$(EXTRAS)]" \
		--editable plugins/gpurun-transformers
	touch $@ $(VENV)/.core

$(VENV)/.core: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable .
	touch $@

demo: $(VENV)/.core
	$(BIN)/gpurun exp experiments/xor.toml

test: setup
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal -m "not gpu and not slow" $(ARGS)

test-slow: setup
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal -m "not gpu and slow" $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

docs: setup
	$(BIN)/python docs/generate.py

lowest:
	PYTHON=$(PYTHON) EXTRAS=$(EXTRAS) bash .ci/versions-check lowest $(LOWEST_VENV) $(ARGS)

newest:
	PYTHON=$(PYTHON) EXTRAS=$(EXTRAS) bash .ci/versions-check newest $(NEWEST_VENV) $(ARGS)

windows:
	PYTHON=$(PYTHON) bash .ci/windows-check $(ARGS)

benchmarks: setup
	$(BIN)/python -m pip install --quiet --editable ".[benchmarks]"
	for name in speed own_work busy sweeps verdicts fairness overheads stored_runs data_loading scale limits fine_tuning tables; do \
		$(BIN)/python benchmarks/$$name.py || exit; done

# On a machine with a network: the wheels and data that gpu-check needs, for the GPU machine's Python.
gpu-kit: setup
	PYTHONPATH=benchmarks $(BIN)/python .ci/gpu_kit.py $(KIT) $(FOR_PYTHON)

gpu-check:
	PYTHON=$(PYTHON) KIT=$(KIT) OUT=$(OUT) bash .ci/gpu-check
