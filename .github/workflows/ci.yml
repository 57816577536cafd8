# The targets of .ci/run, side by side.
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
        target: [test, test-thorough, test-cuda, test-nnunet, lint, docs]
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
      - run: make ${{ matrix.target }}
        env:
          PIP_NO_CACHE_DIR: "1"  # PyTorch's default build is gigabytes, and a runner's disk is small.
