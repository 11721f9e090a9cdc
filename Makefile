# Every target but `gpu` sets up what it needs, in a virtual environment inside the checkout.
PYTHON ?= python3
VENV ?= .venv
# A CUDA 13 build, with the headers that the emulator compiles against.
TORCH ?= torch==2.16.0 torchvision==0.29.2 'nvidia-cuda-crt==13.2.*'
EXTRAS ?= demo,test,lint,wheel
# The latest patch of each supported release.
TORCHES ?= 2.11.0 2.12.1 2.13.0 2.14.1 2.15.0 2.16.0
OUT ?= build
PYTEST = -m pytest -q -n 2 --dist worksteal
# Two test workers share the cores, so a thread that spins while it waits holds up the other worker.
test-cpu test-cuda sanitize gpu: export OMP_WAIT_POLICY = PASSIVE
# Installing compiles no bytecode, since most is never imported. What is imported must then be cached.
unexport PYTHONDONTWRITEBYTECODE
RUN = $(VENV)/bin/python
INSTALL = $(RUN) -m uv pip install -q --python $(RUN)
CPP = $(shell find csrc tests -name '*.cpp' -o -name '*.h')

.PHONY: demo test test-cpu test-cuda gpu sanitize warnings lint format bench wheel compile_commands.json

demo: $(VENV)/ready
	$(RUN) examples/demo.py

test: test-cpu test-cuda

test-cpu: $(VENV)/ready
	$(RUN) -m torch_memkit build
	$(RUN) $(PYTEST) --ignore tests/cuda $(ARGS)

# On a GPU if there is one, and otherwise on the emulator. Having neither is a failure, not a skip.
test-cuda: $(VENV)/ready
	MEMKIT_REQUIRE_CUDA=1 $(RUN) -m tests.cuda_emulator $(PYTEST) tests/cuda $(ARGS)

# With the Python that is there. It installs and downloads nothing.
gpu:
	$(PYTHON) -m tools.gpu_report $(OUT)/gpu-report.md $(ARGS)

# Python is not built with the sanitizers, so their runtime has to be loaded first, and its own leaks are not reported.
sanitize: export TORCH_MEMKIT_CACHE = $(abspath build/sanitized)
sanitize: $(VENV)/ready
	CXX='g++ -g1 -fsanitize=address,undefined -fno-sanitize=vptr -fno-sanitize-recover=all' \
	  $(RUN) -c 'from torch_memkit._native import build; build.build()'
	LD_PRELOAD="$$(g++ -print-file-name=libasan.so) $$(g++ -print-file-name=libstdc++.so)" \
	  ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 $(RUN) $(PYTEST) --capture=sys \
	  -m 'not slow and not real_memory' --ignore tests/cuda --ignore tests/native --ignore tests/core $(ARGS)

warnings: $(VENV)/ready
	$(RUN) -m tools.cpp warnings

compile_commands.json: $(VENV)/ready
	$(RUN) -m tools.cpp compile-commands

lint: $(VENV)/ready
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy
	$(VENV)/bin/lint-imports --no-cache --no-logo
	$(RUN) -m tools.cpp layers
	$(VENV)/bin/clang-format --dry-run --Werror $(CPP)

format: $(VENV)/ready
	$(RUN) -m ruff check --fix-only .
	$(RUN) -m ruff format .
	$(VENV)/bin/clang-format -i $(CPP)

wheel: $(VENV)/ready
	$(RUN) -m tools.wheel dist $(TORCHES)

bench: $(VENV)/ready
	$(INSTALL) -e '.[bench]'
	$(RUN) -m benchmarks $(ARGS)

# Pip fetches only uv, which installs a CUDA build of torch several times as fast.
$(VENV)/ready: pyproject.toml Makefile
	$(PYTHON) -m venv $(VENV)
	$(RUN) -m pip install -q uv
	$(INSTALL) $(TORCH) -e '.[$(EXTRAS)]'
	touch $@
