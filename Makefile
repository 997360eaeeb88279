PYTHON ?= python3
# The package accepts torch 2.11 and later. `make test TORCH=2.11.0` tests one in an environment of its own.
PINNED_TORCH := 2.13.0
TORCH ?= $(PINNED_TORCH)
VENV ?= $(if $(filter $(PINNED_TORCH),$(TORCH)),.venv,build/torch-$(TORCH))
DEVICE ?= cpu
BIN := $(VENV)/bin
TORCHRUN := $(BIN)/torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2
export OMP_NUM_THREADS ?= 1

.PHONY: demo test lint docs bench gpu-check

demo: $(VENV)/.examples
	$(TORCHRUN) examples/two_losses.py

# The tests start many processes, each of which would otherwise compile the sources where bytecode is not kept.
test: $(VENV)/.dev
	$(BIN)/python -m compileall -q src tests examples benchmarks
	$(BIN)/pytest --numprocesses 2 --dist loadfile

lint: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.dev
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

bench: $(VENV)/.dev $(VENV)/.jax
	$(BIN)/python benchmarks/run.py --device $(DEVICE)

# It installs nothing: $(PYTHON) must have torch, optree and cloudpickle. Without a GPU it runs on the CPU.
gpu-check:
	PYTHONPATH=src$(if $(PYTHONPATH),:$(PYTHONPATH)) $(PYTHON) -m gpu_check

# One empty file for each extra records that it is installed. pip would compile the bytecode on one core.
# As pip does, this passes over the few files that are written for another version of Python.
$(VENV)/.examples $(VENV)/.dev $(VENV)/.jax: $(VENV)/.%: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --no-compile torch==$(TORCH) --editable ".[$*]"
	$(BIN)/python -W ignore -m compileall -qq -j 0 -x /tests/ $(VENV)/lib || true
	touch $@
