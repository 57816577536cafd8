# The targets of .ci/run side by side, and the tests on other systems.
name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  make:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        target: [test, test-thorough, test-cuda, test-nnunet, test-windows, lint, docs]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install the emulator for the AArch64 kernels
        if: matrix.target == 'test'
        run: |
          sudo apt-get update -qq
          sudo apt-get install -qq --no-install-recommends qemu-user binutils-aarch64-linux-gnu
      - name: Install micromamba, which fetches Windows' Python and actionlint
        if: matrix.target == 'test-windows' || matrix.target == 'lint'
        uses: mamba-org/setup-micromamba@v2
      - run: make ${{ matrix.target }}
        env:
          PIP_NO_CACHE_DIR: "1"  # PyTorch's default build is gigabytes, and a runner's disk is small.

  systems:
    name: ${{ matrix.name }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        include:
          - {name: Windows, runner: windows-latest}
          - {name: macOS on Arm, runner: macos-15}
          - {name: Linux on Arm, runner: ubuntu-24.04-arm}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: python -m pip install --no-cache-dir --editable ".[test,demo]"
      - run: python -m pytest -n auto --maxprocesses 4 --dist worksteal -m "not thorough"
