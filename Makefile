PYTHON ?= python3
VENV ?= .venv
PYTEST_FLAGS ?= -n auto --maxprocesses 8 --dist loadfile

BIN := $(VENV)/bin
export PATH := $(abspath $(BIN)):$(PATH)

.PHONY: sanitize fuzz-npy conformance random-graphs dynamic-graphs fuzz-onnx operator-table
.PHONY: opencl-layers mutation-test
.PHONY: help demo test lint qemu test-packages clean

help: ## list these targets
	@sed -n 's/^\([a-z-]*\):.*## /make \1\t/p' $(MAKEFILE_LIST) | expand -t 22

demo: $(VENV)/.installed qemu ## build the example for aarch64, and run it under QEMU
	$(BIN)/nbuild examples/digits/digits.onnx --target aarch64 -o out/digits
	$(BIN)/nbuild verify out/digits --input examples/digits/samples.npz
	$(BIN)/python examples/digits/predict.py out/digits

test: lint test-packages ## run the linters and the tests
	$(BIN)/pytest $(PYTEST_FLAGS)

conformance: $(VENV)/.installed-dev qemu ## run all of ONNX's node tests on aarch64 under QEMU
	PYTHONPATH=tests $(BIN)/python -m support.node_suite

random-graphs: $(VENV)/.installed-dev qemu ## compare 3,000 random graphs with ONNX Runtime
	PYTHONPATH=tests $(BIN)/python -m support.random_graphs --count 3000

dynamic-graphs: $(VENV)/.installed-dev test-packages ## compare 2,000 random graphs with dynamic axes, and 100 more under ASan
	PYTHONPATH=tests $(BIN)/python -m support.random_graphs --dynamic --count 2000
	PYTHONPATH=tests $(BIN)/python -m support.random_graphs --dynamic --first 2000 --count 100 --engines rpi5-neon-asan aarch64-ref-asan

opencl-layers: $(VENV)/.installed-dev ## run all the layer tests on this machine's OpenCL driver
	LAYER_DRIVER=system $(BIN)/pytest tests/layers -k opencl

fuzz-onnx: $(VENV)/.installed-dev ## feed 100,000 mutated ONNX files to the frontend
	PYTHONPATH=tests $(BIN)/python -m support.mutants --count 100000

fuzz-npy: $(VENV)/.installed-dev test-packages ## feed a million damaged .npy files to the C reader
	PYTHONPATH=tests $(BIN)/python -m support.npy_fuzz --count 1000000

sanitize: $(VENV)/.installed-dev test-packages ## run MODELS (.onnx files) under ASan and UBSan on aarch64
	PYTHONPATH=tests $(BIN)/python -m support.sanitize $(or $(MODELS),examples/digits/digits.onnx)

mutation-test: $(VENV)/.installed-dev qemu ## check that verify catches damaged layers of MODELS (.onnx files)
	PYTHONPATH=tests $(BIN)/python -m support.weight_mutation $(if $(PRECISION),--precision $(PRECISION)) $(or $(MODELS),examples/digits/digits.onnx)

operator-table: $(VENV)/.installed ## write the generated part of docs/operators.md
	$(BIN)/python scripts/operator_table.py

lint: $(VENV)/.installed-dev ## run ruff, mypy and the check of the imports' direction
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

clean: ## remove what the targets above have made
	rm -rf .venv out/digits .hypothesis .import_linter_cache .mypy_cache .pytest_cache .ruff_cache

qemu:
	@command -v qemu-aarch64 >/dev/null || scripts/install-packages qemu-user

test-packages:
	@scripts/install-packages $$(sed 's/#.*//' .ci/packages)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "nbuild needs Python 3.11 or later: make PYTHON=python3.11")'
	@$(PYTHON) -c 'import ensurepip' 2>/dev/null || scripts/install-packages $(notdir $(PYTHON))-venv
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable .
	@touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[dev]'
	@touch $@ $(VENV)/.installed
