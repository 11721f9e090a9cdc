# Every target sets up what it needs, in a virtual environment inside the checkout.
PYTHON ?= python3
VENV ?= .venv
# A CUDA 13 build, with the headers that the emulator compiles against.
TORCH ?= torch==2.14.1 torchvision==0.29.1 'nvidia-cuda-crt==13.0.*'
PYTEST = -m pytest -q -n 2 --dist worksteal
# Two test workers share the cores, so a thread that spins while it waits holds up the other worker.
test-cpu test-cuda: export OMP_WAIT_POLICY = PASSIVE
# Pip compiles no bytecode here, since most is never imported. What is imported must then be cached.
unexport PYTHONDONTWRITEBYTECODE
RUN = $(VENV)/bin/python
CPP = $(shell find csrc tests -name '*.cpp' -o -name '*.h')

.PHONY: demo test test-cpu test-cuda lint format bench

demo: $(VENV)/ready
	$(RUN) examples/train_gpt2.py

test: test-cpu test-cuda

test-cpu: $(VENV)/ready
	$(RUN) -m torch_memkit build
	$(RUN) $(PYTEST) --ignore tests/cuda $(ARGS)

# On a GPU if there is one, and otherwise on the emulator. Having neither is a failure, not a skip.
test-cuda: $(VENV)/ready
	MEMKIT_REQUIRE_CUDA=1 $(RUN) -m tests.cuda_emulator $(PYTEST) tests/cuda $(ARGS)

lint: $(VENV)/ready
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy
	$(VENV)/bin/lint-imports --no-cache --no-logo
	$(VENV)/bin/clang-format --dry-run --Werror $(CPP)

format: $(VENV)/ready
	$(RUN) -m ruff check --fix-only .
	$(RUN) -m ruff format .
	$(VENV)/bin/clang-format -i $(CPP)

bench: $(VENV)/ready
	$(RUN) -m pip install -q -e '.[bench]'
	$(RUN) -m benchmarks $(ARGS)

$(VENV)/ready: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(RUN) -m pip install -q --no-compile $(TORCH) -e '.[demo,test,lint]'
	touch $@
