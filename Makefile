# Each target sets up what it needs in $(VENV).
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Many tests start a process, and each would compile all that it imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-thorough stress test-large test-windows test-nnunet test-cuda test-gpu lint lint-workflow docs bench bench-nnunet bench-gpu clean
.PRECIOUS: $(VENV)/installed-%

demo: $(VENV)/installed-demo
	$(BIN)/voxelith demo

test: $(VENV)/installed-test $(VENV)/installed-demo
	$(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal -m "not thorough"

# The rest: other CPUs' kernels, the largest networks, and the other cases of slow tests.
test-thorough: $(VENV)/installed-test
	$(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal -m thorough

# The full counts of what `make test` has a slice of. The tests that take times run last, and alone.
RANDOM_TESTS := tests/ops/test_random_ops.py tests/passes/test_fusion.py \
	$(foreach name,attention backward_kernels conv_schedules half_precision in_place,tests/backends/cpu/test_$(name).py)
stress: $(VENV)/installed-test
	VOXELITH_STRESS=1 $(BIN)/pytest -n auto --dist worksteal tests/end_to_end/stress $(RANDOM_TESTS) --ignore tests/end_to_end/stress/test_interrupts.py
	VOXELITH_STRESS=1 $(BIN)/pytest tests/end_to_end/stress/test_interrupts.py

# Tensors past 2^32 elements: a few minutes, 20 GB of memory and 5 GB in the temporary folder.
test-large: $(VENV)/installed-test
	$(BIN)/pytest tests/end_to_end/large --durations 0

# Windows' own Python, under Wine. TESTS picks other tests than the core ones, as in: make test-windows TESTS=tests
TESTS ?= @tests/core.txt
test-windows: $(VENV)/windows/installed
	.ci/windows-python $(VENV)/windows -m pytest -n auto --maxprocesses 4 --dist worksteal -m "not thorough" \
		-o faulthandler_timeout=300 -o faulthandler_exit_on_timeout=true $(TESTS)

# Results folders and the PyTorch bridge against nnU-Net itself, which brings many more packages.
test-nnunet: $(VENV)/installed-test-nnunet
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal tests/end_to_end/nnunet

bench-nnunet: $(VENV)/installed-test-nnunet
	THP_MEM_ALLOC_ENABLE=1 $(BIN)/python -m benchmarks.nnunet $(CASE)

# The CUDA back end without a GPU. Triton cannot interpret and compile in one process.
test-cuda: $(VENV)/installed-test $(VENV)/installed-cuda
	TRITON_INTERPRET=1 $(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal tests/backends/cuda --ignore tests/backends/cuda/test_compiling.py
	$(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal tests/backends/cuda/test_compiling.py

# These two install nothing: they use $(PYTHON) as it is, with its own PyTorch and Triton.
test-gpu:
	PYTHONPATH=src $(PYTHON) -m pytest -n auto --maxprocesses 16 --dist worksteal tests/backends/cuda --ignore tests/backends/cuda/test_compiling.py

bench-gpu:
	PYTHONPATH=src $(PYTHON) -m benchmarks.gpu $(CASE) $(if $(SEED),--seed $(SEED))

lint: $(VENV)/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --platform win32 src/voxelith/system
	$(BIN)/mypy --platform darwin src/voxelith/system
	$(BIN)/lint-imports
	$(if $(shell command -v micromamba),$(MAKE) lint-workflow,@echo "The workflow is not checked: that needs micromamba.")

lint-workflow: $(VENV)/actionlint
	$(VENV)/actionlint/bin/actionlint

docs: $(VENV)/installed-docs
	PATH="$(abspath $(BIN)):$$PATH" mkdocs build --strict

# CASE picks the rows whose names or groups contain one of its words, as in: make bench CASE="meshnet5 64to64"
# SEED draws the sizes of CASE=survey and CASE=drawn.
bench: $(VENV)/installed-bench
	$(BIN)/python -m benchmarks $(CASE) $(if $(SEED),--seed $(SEED)) $(if $(THREADS),--threads $(THREADS)) $(if $(CHART),--chart $(CHART))

clean:
	rm -rf $(VENV) voxelith-demo

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/actionlint: | $(BIN)/python
	micromamba create --yes --quiet --prefix $(abspath $@) --override-channels --channel conda-forge actionlint

$(VENV)/windows/installed: pyproject.toml .ci/install-windows | $(BIN)/python
	$(BIN)/python -m pip install --quiet "uv>=0.8"
	.ci/install-windows $(@D) $(BIN)/uv
	touch $@

$(VENV)/installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
