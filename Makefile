PYTHON ?= python3
TORCH ?= 2.13.0
EXECUTORCH ?= 1.4.1
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready-$(TORCH)
PYTEST := $(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist worksteal

MATRIX ?= 2.13.0 2.14.1 2.15.0 2.16.0
OLDEST_PYTHON ?= python3.10

.PHONY: demo test thorough lint docs bench models executorch matrix

demo: $(READY)
	$(BIN)/python examples/validate.py

test: $(READY)
	$(PYTEST)

thorough: $(READY)
	$(PYTEST) -m hypothesis --hypothesis-profile thorough -k "$(ONLY)"

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(READY)
	$(BIN)/python -m pip install -q -e ".[docs]"
	$(BIN)/mkdocs build --strict

bench: $(READY)
	$(BIN)/python -m benchmarks $(ONLY)

models: $(READY)
	$(BIN)/python -m pip install -q -e ".[models]"
	$(BIN)/python -m pytest -v tests/pretrained.py tests/limits/all_architectures.py tests/guards/real.py \
		tests/hosts/service.py
	$(BIN)/python -m pytest -v tests/partition/parts_on_models.py tests/passes/patterns_on_models.py
	$(BIN)/python -m pytest -v tests/compare/real.py
	$(MAKE) executorch VENV=.venv-executorch

# A release of ExecuTorch is built for one release of torch, so it gets an environment of its own.
executorch: $(READY)
	$(BIN)/python -m pip install -q "torch==$(TORCH)" "executorch==$(EXECUTORCH)"
	$(BIN)/python -m pytest -v tests/guards/on_executorch.py

matrix:
	for torch in $(MATRIX); do $(MAKE) test TORCH=$$torch VENV=.venv-$$torch || exit; done
	$(MAKE) test PYTHON=$(OLDEST_PYTHON) VENV=.venv-oldest

$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q "torch==$(TORCH)" -e ".[dev]"
	rm -f $(VENV)/.ready-*
	touch $@
