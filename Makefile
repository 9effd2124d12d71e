PYTHON ?= python3
TORCH ?= 2.13.0
EXECUTORCH ?= 1.4.1
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready-$(TORCH)
MACHINE := exportkit/_contract/check/compiled/machine.c
PYTEST := $(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist worksteal

MATRIX ?= 2.10.0 2.11.0 2.12.1 2.13.0 2.14.1 2.15.0 2.16.0
OLDEST_PYTHON ?= python3.10
NEWEST_PYTHON ?= python3.15

# The lowest version that we declare of each dependency, and of the onnx and testing extras.
FLOORS = $(shell sed -nE '/^dependencies/,/^]/p; /^(onnx|testing) =/p' pyproject.toml \
	| grep -oE '[a-z0-9_-]+>=[0-9.]+' | sed 's/>=/==/')
# The dev extra needs later versions of these.
BELOW_DEV := click% hypothesis% safetensors% typing_extensions%

.PHONY: demo test long thorough lint docs bench models executorch matrix lowest sanitize

demo: $(READY)
	$(BIN)/python examples/validate.py

test: $(READY)
	$(PYTEST) -m "not slow and not long"

long: $(READY)
	$(PYTEST) -m "long and not slow"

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
		tests/hosts/service.py tests/observe/decoders.py
	$(BIN)/python -m pytest -v tests/compare/real.py tests/draft/real_models.py
	$(BIN)/python -m pytest -v tests/partition/parts_on_models.py tests/passes/patterns_on_models.py
	$(PYTEST) -m slow
	$(MAKE) executorch VENV=.venv-executorch

# A release of ExecuTorch is built for one release of torch, so it gets an environment of its own.
executorch: $(READY)
	$(BIN)/python -m pip install -q "torch==$(TORCH)" "executorch==$(EXECUTORCH)"
	$(BIN)/python -m pytest -v tests/guards/on_executorch.py

# The check in C is built again with AddressSanitizer and UBSan, in a copy of the package.
sanitize: $(READY)
	rm -rf build/sanitize && mkdir -p build/sanitize && cp -r exportkit tests build/sanitize
	$(CC) -g -O1 -shared -fPIC -Wall -Wextra -Werror -fsanitize=address,undefined \
		-fno-sanitize-recover=all $(MACHINE) -o build/sanitize/$(MACHINE:.c=.abi3.so) \
		-I$$($(BIN)/python -c "import sysconfig; print(sysconfig.get_paths()['include'])")
	cd build/sanitize && PYTHONMALLOC=malloc ASAN_OPTIONS=detect_leaks=0 \
		LD_PRELOAD="$$($(CC) -print-file-name=libasan.so) $$($(CC) -print-file-name=libstdc++.so)" \
		$(abspath $(BIN))/python -m pytest -q --hypothesis-profile thorough \
		tests/contract/test_compiled.py

matrix:
	for torch in $(MATRIX); do $(MAKE) test long TORCH=$$torch VENV=.venv-$$torch || exit; done
	$(MAKE) lowest PYTHON=$(OLDEST_PYTHON) TORCH=$(firstword $(MATRIX)) VENV=.venv-oldest
	$(MAKE) test long PYTHON=$(NEWEST_PYTHON) TORCH=$(lastword $(MATRIX)) VENV=.venv-newest

# This downgrades packages, so give it a VENV of its own. Those in BELOW_DEV go into a folder, for a
# second run of the tests that use them.
lowest: $(READY)
	$(BIN)/python -m pip install -q $(filter-out $(BELOW_DEV),$(FLOORS)) -e ".[dev]"
	$(PYTEST) -m "not slow"
	$(BIN)/python -m pip install -q --no-deps --upgrade --target $(VENV)/below-dev \
		$(filter $(BELOW_DEV),$(FLOORS))
	PYTHONPATH=$(abspath $(VENV))/below-dev $(PYTEST) -m "not slow" tests/cli tests/contract/test_sample.py

$(READY): pyproject.toml setup.py $(MACHINE)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q "torch==$(TORCH)" -e ".[dev]"
	rm -f $(VENV)/.ready-*
	touch $@
