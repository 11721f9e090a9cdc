name: Wheels

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  wheel:
    # The oldest system with g++ 11, so that the wheel serves it and all later ones.
    runs-on: ubuntu-22.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        python: ["3.10", "3.11", "3.12", "3.13", "3.14"]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - name: Make room for several builds of torch
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: make wheel EXTRAS=wheel TORCH=torch
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.python }}
          path: dist/*.whl
