SHELL := bash
.SHELLFLAGS := -o pipefail -c
PYTHON ?= python3
BIN := .venv/bin
CORE_TESTS := tests/kernels tests/vocab tests/losses tests/moe tests/rl

.PHONY: setup train test test-all test-core setup-stacks test-stacks test-null-gpu test-null-gpu-recipes lint docs gpu compat

setup: .venv/installed

# torch goes first and by itself, so that nothing else picks its build.
.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(shell grep '^torch==' constraints.txt)
	$(BIN)/pip install --quiet -c constraints.txt -e '.[nemo,dev]'
	touch $@

# nemo prints its imports' warnings and the whole config before a plugin can step in; those go to runs/ too.
train: setup
	@mkdir -p runs
	$(BIN)/nemo llm pretrain --factory distloss_gpt --direct -y 2>runs/nemo-errors.log \
		| tee runs/nemo.log | sed -un '/^Launching/,$$p' || { tail -n 30 runs/nemo-errors.log; exit 1; }

# Two files run at a time, one on each core, in their own order, which puts the longest early.
PYTEST := -m pytest -q -n 2 --dist loadfile --no-loadscope-reorder

test: setup
	$(BIN)/python $(PYTEST) -m 'not slow'

test-all: setup
	$(BIN)/python $(PYTEST) -m slow

test-core: setup
	$(BIN)/python $(PYTEST) $(CORE_TESTS)

# Megatron-LM and Megatron-Bridge need Python 3.12. The variable lets pyenv's shim find one.
PYTHON312 ?= $(or $(shell PYENV_VERSION=3.12 python3.12 -c 'import sys; print(sys.executable)' 2>/dev/null),$(OWN_PYTHON312))
OWN_PYTHON312 := .venv-python3.12/bin/python

$(OWN_PYTHON312):
	@command -v micromamba >/dev/null || { echo 'This needs python3.12 or micromamba on PATH, or PYTHON312=FILE' >&2; exit 1; }
	micromamba create --quiet --yes --prefix "$(CURDIR)/.venv-python3.12" --channel conda-forge python=3.12

setup-stacks: .venv-stacks/installed

.venv-stacks/installed: tests/stacks/requirements.txt | $(filter $(OWN_PYTHON312),$(PYTHON312))
	$(PYTHON312) -m venv .venv-stacks
	.venv-stacks/bin/pip install --quiet $(shell grep '^torch==' $<)
	.venv-stacks/bin/pip install --quiet --no-deps --requirement $<
	touch $@

test-stacks: setup setup-stacks
	.venv-stacks/bin/python $(PYTEST) tests/stacks tests/megatron

# The stacks' torch is a CUDA build.
NULL_GPU := -m tests.null_gpu
test-null-gpu: setup-stacks
	.venv-stacks/bin/python $(NULL_GPU) -m nemo_distloss check --tp 2 --gloo
	.venv-stacks/bin/python $(NULL_GPU) $(PYTEST) -m gpu tests/null_gpu/test_counts.py tests/megatron/test_gpu.py \
		tests/kernels/test_gpu.py tests/moe/test_gpu_path.py

# NeMo's environment may hold a CPU build of torch, so a CUDA build goes before it on the path.
.venv-cuda-torch/installed: .venv/installed
	$(BIN)/pip install --quiet --upgrade --target $(@D) -c constraints.txt $(subst ==,===,$(shell grep '^torch==' constraints.txt))
	touch $@

test-null-gpu-recipes: .venv-cuda-torch/installed
	PYTHONPATH=$(CURDIR)/$(<D) $(BIN)/python $(NULL_GPU) -m pytest -q -n 2 tests/null_gpu/test_recipes.py

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

LINKED := LICENSE examples recipes tests/megatron/judged_settings.txt nemo_distloss/models/families \
	nemo_distloss/megatron/stacks nemo_distloss/runs/config/schema.py
docs: setup
	rm -rf build/manual
	mkdir -p build/manual
	tar -c --exclude __pycache__ *.md docs $(LINKED) | tar -x -C build/manual
	$(BIN)/mkdocs build

# Installs nothing: any Python with torch, Triton and pytest will do.
GPU_PYTHON ?= $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON))
gpu:
	$(GPU_PYTHON) -m tests.gpu_report $(GPU_OPTIONS)

# $(call stack,name,python,packages,tests): run tests in an environment of their own.
define stack
	$(2) -m venv .venv-$(1)
	.venv-$(1)/bin/pip install --quiet $(firstword $(3))
	.venv-$(1)/bin/pip install --quiet $(3) pytest numpy psutil
	.venv-$(1)/bin/python -m pytest -q $(4)
endef

MEGATRON_EXTRAS := einops psutil pyyaml
.PHONY: compat-torch-2.7 compat-megatron-0.15 compat-megatron-0.16 compat-megatron-0.18
compat: compat-torch-2.7 compat-megatron-0.15 compat-megatron-0.16 compat-megatron-0.18
# The interpreter of its Triton cannot run a for loop with a later numpy.
compat-torch-2.7:
	$(call stack,torch-2.7,$(PYTHON),torch==2.7.1 'numpy<2.4',$(CORE_TESTS))
compat-megatron-0.15:
	$(call stack,megatron-0.15,$(PYTHON),torch==2.13.0 megatron-core==0.15.3 $(MEGATRON_EXTRAS),tests/megatron)
compat-megatron-0.16:
	$(call stack,megatron-0.16,$(PYTHON),torch==2.13.0 megatron-core==0.16.1 $(MEGATRON_EXTRAS),tests/megatron)
compat-megatron-0.18: | $(filter $(OWN_PYTHON312),$(PYTHON312))
	$(call stack,megatron-0.18,$(PYTHON312),torch==2.13.0 megatron-core==0.18.0 $(MEGATRON_EXTRAS),tests/megatron)
