PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
CHOSEN := not slow

.PHONY: demo test test-slow test-lowest vendor-files lint bench cuda-check wheel install clean

demo: install $(VENV)/.demo
	rm -rf build/demo
	$(BIN)/optap run -o build/demo -- $(BIN)/python examples/train_transformer.py

test: install $(VENV)/.test
	$(BIN)/pytest -n auto --dist loadfile -m '$(CHOSEN)' $(PYTEST_ARGS)

test-slow: install $(VENV)/.test
	$(BIN)/pytest -n auto --dist loadfile -m slow $(PYTEST_ARGS)

# In an environment of its own, with the lowest version of everything that pyproject.toml allows.
test-lowest:
	mkdir -p build
	$(PYTHON) .ci/lowest.py > build/lowest.txt
	$(MAKE) test VENV=build/lowest PIP_ARGS='--constraint build/lowest.txt' CHOSEN='not slow or lowest'

PYTHONS := $(foreach version,3.9 3.10 3.11 3.12 3.13 3.14 3.14t,build/python$(version)/.done)

# Other makers' builds that some tests use for real. Needs micromamba, and x86-64.
vendor-files: build/conda-torch/.done build/conda-hip/.done build/triton/.done build/torch-npu/.done $(PYTHONS)

build/conda-torch/.done:
	micromamba create -y -q -p $(abspath $(@D)) -c conda-forge 'pytorch=2.13.0=cpu_generic_py311*'
	touch $@

build/conda-hip/.done:
	micromamba create -y -q -p $(abspath $(@D)) -c conda-forge hip-runtime-amd=6.3.3
	touch $@

build/python%/.done:
	micromamba create -y -q -p $(abspath $(@D)) -c conda-forge python=$(*:t=) $(if $(filter %t,$*),python-freethreading)
	touch $@

# Only for the ROCm headers in it. Installed, it would change what PyTorch does.
build/triton/.done: | $(BIN)/python
	$(BIN)/pip download --quiet --no-deps --dest $(@D) triton==3.9.0
	cd $(@D) && $(abspath $(BIN))/python -c 'import glob, zipfile; wheel = zipfile.ZipFile(*glob.glob("*.whl")); \
		wheel.extractall(members=[name for name in wheel.namelist() if "/amd/include/" in name])' && rm *.whl
	touch $@

# Kept out of the environment, where it would load itself at every `import torch`. Its tests put it on their path.
build/torch-npu/.done: | $(BIN)/python
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(@D) torch-npu==2.13.0
	touch $@

lint: install $(VENV)/.test $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: install $(VENV)/.test $(VENV)/.bench
	$(BIN)/python benchmarks/run_all.py $(BENCH_ARGS)

# Needs an NVIDIA GPU, and optap installed in a Python whose PyTorch is built for CUDA.
cuda-check:
	$(PYTHON) benchmarks/cuda_check.py

wheel: install
	$(BIN)/pip wheel --quiet --no-deps --no-build-isolation --wheel-dir dist .

# A strict editable install is a tree of links, which misses new files until it is made again.
# It is compiled as an ordinary install would be, since Python may have been told not to keep bytecode.
install: $(VENV)/.base
	$(BIN)/pip install --quiet --no-deps --no-build-isolation --config-settings editable_mode=strict --editable .
	$(BIN)/python -m compileall -q build/__editable__*/optap

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet 'setuptools>=77'
	$(BIN)/pip install --quiet $(PIP_ARGS) --no-build-isolation --config-settings editable_mode=strict --editable .
	touch $@

$(VENV)/.%: $(VENV)/.base
	$(BIN)/pip install --quiet $(PIP_ARGS) --no-build-isolation --config-settings editable_mode=strict --editable '.[$*]'
	touch $@

clean:
	rm -rf $(VENV) build dist *.egg-info
