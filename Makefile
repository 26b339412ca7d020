PYTHON ?= python3
TORCH_VERSION ?= 2.13.0
# Passed on to pytest or to the benchmarks: make bench ARGS="speed --workloads haversine"
ARGS ?=

BIN := .venv/bin
INSTALLED := .venv/installed-with-torch-$(TORCH_VERSION)
NOTEBOOKS_INSTALLED := .venv/notebooks-installed
XLA_ENV := $(CURDIR)/.venv-xla
XLA_INSTALLED := .venv-xla/installed
NEWEST_ENV := $(CURDIR)/.venv-newest
NEWEST_INSTALLED := .venv-newest/installed
LIBRARIES_PYTHON := .venv-libraries/bin/python
LIBRARIES_INSTALLED := .venv-libraries/installed
PACKAGES_OF := -c 'import sysconfig; print(sysconfig.get_path("purelib"))'
CONDA ?= $(shell command -v micromamba || command -v mamba || command -v conda)

PYTEST := $(BIN)/python -m pytest --numprocesses logical --maxprocesses 4
LAZY_TESTS := tests/lazy tests/hooks/xarray/test_census.py
ON_DEVICE := -p tests.devices.plugin $(LAZY_TESTS)
XLA_PYTEST := PJRT_DEVICE=CPU CPU_NUM_DEVICES=4 \
	LD_LIBRARY_PATH="$(XLA_ENV)/lib$${LD_LIBRARY_PATH:+:$$LD_LIBRARY_PATH}" \
	"$(XLA_ENV)/bin/python" -m pytest tests/xla $(ON_DEVICE) --device xla
# These two variables hold NumPy's BLAS to older kernels, which would flatter torchcubed.
FAIR_BLAS := env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE

# A GPU machine often has its own torch and no network: use its Python if that has what is needed.
ifneq ($(filter %-gpu,$(MAKECMDGOALS)),)
OWN_PYTHON := $(shell $(PYTHON) -c 'import torch, cubed' 2>/dev/null && echo $(PYTHON))
# A failed test must not keep the benchmarks from running.
MAKEFLAGS += --keep-going
endif
GPU_PYTHON := PYTHONPATH="$(CURDIR)$${PYTHONPATH:+:$$PYTHONPATH}" $(or $(OWN_PYTHON),$(BIN)/python)

.PHONY: help setup demo test lint test-long test-cubed conformance conformance-lazy test-xla test-gpu \
	test-slow test-newest test-compiled test-xarray test-devices bench bench-memory bench-gpu \
	notebooks require-gpu test-dask test-libraries

help:
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "make %-16s %s\n", $$1, $$2}' Makefile

setup: $(INSTALLED) ## build .venv; TORCH_VERSION=... picks another torch

demo: setup ## climate projections from Zarr to Zarr, then a race with Dask and plain Cubed
	$(BIN)/python examples/demo.py

test: setup ## the tests, but for the slow ones
	$(PYTEST) -m 'not slow' $(ARGS)

test-slow: setup ## the tests that start clusters, servers or many processes, or compile much
	$(PYTEST) -m slow $(ARGS)

test-newest: $(NEWEST_INSTALLED) ## the census and the hooks on the newest releases; ARGS=tests runs all
	"$(NEWEST_ENV)/bin/python" -m pytest --numprocesses logical --maxprocesses 4 \
		$(or $(ARGS),-m 'not slow' tests/hooks)

test-compiled: setup ## three minutes of the lazy tests with compile=True, others for each commit
	$(PYTEST) -p tests.kernels.plugin -m 'not slow' $(LAZY_TESTS) $(ARGS)

lint: setup ## style, formatting, types and the order of imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-long: setup ## the test suite with its long random, fuzzing and crash runs
	TORCHCUBED_LONG_TESTS=1 TORCHCUBED_FUZZ_ROUNDS=$${TORCHCUBED_FUZZ_ROUNDS:-5000} $(PYTEST) $(ARGS)

test-cubed: setup ## Cubed's own tests, with torchcubed as the backend
	$(BIN)/python -m tests.cubed_suite.run $(ARGS)

test-xarray: setup ## xarray's own tests, which must end alike with and without torchcubed
	$(BIN)/python -m tests.xarray_suite.run $(ARGS)

test-dask: setup ## Dask's own array tests, with torchcubed.lazy in place of dask.array
	$(BIN)/python -m tests.dask_suite.run $(ARGS)

test-libraries: $(LIBRARIES_INSTALLED) ## real calls of xclim, xgcm and others: in memory, on Dask and here
	$(LIBRARIES_PYTHON) -m pytest --numprocesses logical --maxprocesses 4 --dist loadfile \
		tests/libraries $(ARGS)

conformance: setup ## the official Array API tests, from the checkout in ARRAY_API_TESTS_DIR
	$(BIN)/python -m tests.conformance.run $(ARGS)

conformance-lazy: setup ## the same tests, on torchcubed.lazy
	$(BIN)/python -m tests.conformance.run --lazy $(ARGS)

test-xla: $(XLA_INSTALLED) ## the tests on torch-xla's CPU plugin, in a conda-forge environment
	$(XLA_PYTEST) --one-in 32 $(ARGS)

test-devices: setup $(XLA_INSTALLED) ## every lazy operation on simulated devices and XLA, and Triton
	$(PYTEST) $(ON_DEVICE) --device sim $(ARGS)
	$(PYTEST) $(ON_DEVICE) --device sim --as-mps --one-in 4 $(ARGS)
	TORCHCUBED_LONG_TESTS=1 $(PYTEST) tests/devices $(ARGS)
	$(XLA_PYTEST) $(ARGS)

test-gpu: require-gpu ## the tests on a CUDA GPU, into bench-output/gpu/report.md
	$(GPU_PYTHON) -m benchmarks.gpu test $(ARGS)

bench: setup ## speed beside plain Cubed and Dask; ARGS=--help lists the options
	$(FAIR_BLAS) $(BIN)/python -m benchmarks $(ARGS)

bench-memory: setup ## peak memory against its bound, and leaks
	$(BIN)/python -m benchmarks memory memory_families leaks $(ARGS)

bench-gpu: require-gpu ## jobs on a CUDA GPU beside the CPU and Dask, into the same report
	$(FAIR_BLAS) $(GPU_PYTHON) -m benchmarks.gpu bench $(ARGS)

notebooks: $(NOTEBOOKS_INSTALLED) ## run the notebooks and store their outputs
	$(BIN)/python notebooks/run.py $(ARGS)

require-gpu: $(if $(OWN_PYTHON),,setup)
	@$(GPU_PYTHON) -c 'import sys, torch; torch.cuda.is_available() or \
	sys.exit(f"No CUDA GPU is visible to torch {torch.__version__} in {sys.executable}")'

# torch goes in first, so that the pin decides its version rather than the project's lower bound.
$(INSTALLED): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	rm -f .venv/installed-with-torch-*
	$(BIN)/python -m pip install --quiet 'torch==$(TORCH_VERSION)'
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

$(NOTEBOOKS_INSTALLED): $(INSTALLED)
	$(BIN)/python -m pip install --quiet --editable '.[notebooks]'
	touch $@

# It also sees the packages of .venv, so only the libraries are installed, and .venv stays as it is.
$(LIBRARIES_INSTALLED): $(INSTALLED) tests/libraries/requirements.txt
	$(BIN)/python -m venv --clear --without-pip .venv-libraries
	$(BIN)/python $(PACKAGES_OF) > "$$($(LIBRARIES_PYTHON) $(PACKAGES_OF))/project.pth"
	$(LIBRARIES_PYTHON) -m pip install --quiet --requirement tests/libraries/requirements.txt
	touch $@

# torch-xla 2.9 needs torch 2.9 and a shared libpython, and declares neither.
$(XLA_INSTALLED): pyproject.toml
	@test -n "$(CONDA)" || { echo "make test-xla builds a conda-forge environment:" \
		"install micromamba, mamba or conda, or name one with CONDA=..." >&2; exit 1; }
	test -x "$(XLA_ENV)/bin/python" || "$(CONDA)" create --yes --quiet --prefix "$(XLA_ENV)" \
		--override-channels --channel conda-forge \
		python=3.12 libpython 'pytorch=2.9.*=cpu_generic*' pip
	"$(XLA_ENV)/bin/python" -m pip install --quiet torch-xla==2.9.0 --editable '.[xarray]' \
		bottleneck cftime dask einops hypothesis icechunk netCDF4 pytest pytest-mock scipy sparse \
		torchdata
	touch $@

# conda-forge has CPU builds of the newest torch, where PyPI's come with gigabytes of CUDA.
$(NEWEST_INSTALLED): pyproject.toml
	@test -n "$(CONDA)" || { echo "make test-newest builds a conda-forge environment:" \
		"install micromamba, mamba or conda, or name one with CONDA=..." >&2; exit 1; }
	test -x "$(NEWEST_ENV)/bin/python" || "$(CONDA)" create --yes --quiet --prefix "$(NEWEST_ENV)" \
		--override-channels --channel conda-forge python=3.13 'pytorch>=2.14=cpu*' pip
	"$(NEWEST_ENV)/bin/python" -m pip install --quiet --editable '.[dev]'
	touch $@
