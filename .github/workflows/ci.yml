name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 4 * * 1"

permissions:
  contents: read

jobs:
  check:
    if: github.event_name != 'schedule'
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          # The last is the default. The oldest torch runs on the first.
          python-version: |
            3.12
            3.11
      - name: Make room for two CUDA builds of torch
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: bash .ci/run

  # Tells of a change in torch's internals before it is released.
  nightly:
    if: github.event_name == 'schedule'
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: make .venv/ready
      - run: .venv/bin/uv pip install --python .venv --upgrade --prerelease allow torch torchvision --index-url https://download.pytorch.org/whl/nightly/cpu
      - name: Check that it is a nightly
        run: .venv/bin/python -c 'import torch; print(torch.__version__); assert "dev" in torch.__version__'
      - run: .venv/bin/python -m torch_memkit doctor
      - if: ${{ !cancelled() }}
        run: make test-cpu
      - if: ${{ !cancelled() }}
        run: make warnings CXX=clang++
