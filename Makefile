# Each target sets up what it needs in a local virtual environment.
#   make demo   trains a small model, evaluates it and says which path ran
#   make test   runs the quick tests
#   make lint   runs ruff, mypy and clang-format
#   make wheel  builds one wheel for Python 3.12 and later, into dist/

PYTHON ?= python3
VENV ?= .venv
PYTEST_ARGS ?= -m "not slow"

# Python 3.15 has no jaxlib 0.10.2, whose headers a wheel for every supported JAX needs.
WHEEL_PYTHON ?= cpython>=3.12,<3.15
WHEEL_DIR ?= dist
EVERY_ARCH := 80,86,89,90a,120
WHEEL_ARCHS := $(or $(JAX_FLASHATTN_CUDA_ARCHS),$(EVERY_ARCH))

# JAX's CUDA 13 build needs driver 580 or later.
DRIVER := $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null | grep -m1 -oE '^[0-9]+')
ifeq ($(DRIVER),)
JAX := jax
JAX_FLASHATTN_CUDA_ARCHS ?= none
else
JAX := jax[$(shell test $(DRIVER) -ge 580 && echo cuda13 || echo cuda12)]
endif
export JAX_FLASHATTN_CUDA_ARCHS JAX_FLASHATTN_OPERATORS JAX_FLASHATTN_DTYPES JAX_FLASHATTN_HEAD_DIMS

BIN := $(VENV)/bin
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python
BUILD_OPTIONS := $(JAX) $(JAX_FLASHATTN_CUDA_ARCHS)/$(JAX_FLASHATTN_OPERATORS)/$(JAX_FLASHATTN_DTYPES)/$(JAX_FLASHATTN_HEAD_DIMS)
NATIVE_SOURCES := CMakeLists.txt $(shell find cmake csrc -type f -not -name '*.pyc')

.PHONY: demo test lint wheel install FORCE

demo: install
	$(BIN)/python examples/train_moe_wikitext103.py --demo --overwrite_output_dir
	$(BIN)/python examples/eval_moe_wikitext103.py --demo --generate --prompt "The statement" --temperature 0.8

test: install
	$(BIN)/pytest -n 2 --dist worksteal $(PYTEST_ARGS)

lint: install
	$(INSTALL) -r pyproject.toml --extra lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	find csrc tests -regex '.*\.\(cc\|h\|cu\|cuh\)' | xargs $(BIN)/clang-format --dry-run --Werror

wheel: | $(BIN)/uv
	JAX_FLASHATTN_CUDA_ARCHS='$(WHEEL_ARCHS)' $(BIN)/uv build --wheel --python '$(WHEEL_PYTHON)' \
	  --config-setting wheel.py-api=cp312 --out-dir $(WHEEL_DIR)

install: $(VENV)/installed

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv

# Editable, so that the package is the source folder plus the built extension, whatever the working directory.
$(VENV)/installed: pyproject.toml $(NATIVE_SOURCES) $(VENV)/build-options
	$(INSTALL) --reinstall-package jax-flashattn --editable ".[test]" "$(JAX)"
	touch $@

# Rewritten only when the options change, which then builds again.
$(VENV)/build-options: FORCE | $(BIN)/uv
	@echo '$(BUILD_OPTIONS)' | cmp -s - $@ || echo '$(BUILD_OPTIONS)' > $@
