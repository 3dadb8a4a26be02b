PYTHON ?= python3
NEWEST_PYTHON ?= python3.13
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := -m pytest --numprocesses=2 --dist=loadfile
REPORT := -rPfE --show-capture=stdout

.PHONY: train test lint test-slow test-parity test-tpu test-vllm test-atropos test-oldest test-newest benchmark

train: $(VENV)/.base
	$(BIN)/python -m jgrpo.train --config=quickstart --workdir=runs/quickstart $(FLAGS)

test: $(VENV)/.dev
	$(BIN)/python $(PYTEST)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-slow: $(VENV)/.dev
	$(BIN)/python $(PYTEST) -m '(slow or multihost or sandbox or gym_server or notebook) and not (parity or gpu)' $(REPORT)

test-parity: $(VENV)/.dev $(VENV)/.parity
	$(BIN)/python $(PYTEST) -m 'parity and not gpu' $(REPORT)

# Every dependency at its lower bound. .ci/run leaves this target out for its time.
test-oldest:
	$(MAKE) VENV=$(VENV)-oldest $(VENV)-oldest/bin/python
	$(PYTHON) tests/oldest.py >$(VENV)-oldest/constraints.txt
	$(MAKE) VENV=$(VENV)-oldest PIP_FLAGS=--constraint=$(VENV)-oldest/constraints.txt test

# The newest JAX needs a newer Python than jgrpo does.
test-newest:
	$(MAKE) VENV=$(VENV)-newest PYTHON=$(NEWEST_PYTHON) $(VENV)-newest/.dev
	$(VENV)-newest/bin/python -m pip install --quiet --upgrade jax
	$(VENV)-newest/bin/python -c 'import jax; print("JAX", jax.__version__)'
	$(VENV)-newest/bin/python -m pytest tests/ops
	$(VENV)-newest/bin/python -m pytest tests/engines/test_native.py -k 'lowers or budget'
	$(VENV)-newest/bin/python -m pytest tests/learner tests/diagnostics -k 'lowers or absent'

# The TPU compiler gets an environment of its own, where JAX cannot mistake it for a TPU.
# .ci/run leaves this target out, because libtpu cannot be installed everywhere.
test-tpu:
	$(MAKE) VENV=$(VENV)-tpu $(VENV)-tpu/.dev $(VENV)-tpu/.tpu
	JAX_PLATFORMS=cpu $(VENV)-tpu/bin/python -m pytest -m tpu_compile $(REPORT)

# vLLM gets its own environment too, with kernels that let it run on a CPU.
test-vllm: $(VENV)/.dev $(VENV)-vllm/.vllm
	JGRPO_TEST_VLLM=$(abspath $(VENV)-vllm/bin/vllm) $(BIN)/python -m pytest -m vllm $(REPORT)

$(VENV)-vllm/.vllm: tests/vllm_cpu/install.py $(wildcard tests/vllm_cpu/torch_kernels/*.py)
	$(PYTHON) -m venv $(VENV)-vllm
	$(VENV)-vllm/bin/python tests/vllm_cpu/install.py
	@touch $@

# And Atropos, whose packages would hide one that jgrpo fails to ask for.
test-atropos: $(VENV)/.dev $(VENV)-atropos/.atropos
	JGRPO_TEST_ATROPOS=$(abspath $(VENV)-atropos/bin/python) $(BIN)/python -m pytest -m atropos $(REPORT)

$(VENV)-atropos/.atropos:
	$(PYTHON) -m venv $(VENV)-atropos
	$(VENV)-atropos/bin/python -m pip install --quiet atroposlib==0.4.0 jinja2
	@touch $@

benchmark: $(VENV)/.base
	$(BIN)/python experiments/benchmark.py $(FLAGS)

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("jgrpo needs Python 3.11 or newer; try make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml | $(BIN)/python
	@echo "Installing jgrpo into $(VENV), which takes a minute or two."
	$(BIN)/python -m pip install --quiet --editable .
	@touch $@

$(VENV)/.dev $(VENV)/.parity $(VENV)/.tpu: $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet $(PIP_FLAGS) --editable '.[$*]'
	@touch $@ $(VENV)/.base
