name: Tests

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: tests-${{ github.ref }}
  cancel-in-progress: true

jobs:
  linux:
    name: Linux, everything
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    env:
      CHROMIUM: /usr/bin/google-chrome # the runner's own
      PIP_NO_CACHE_DIR: "1" # PyTorch's CUDA libraries leave little room for a second copy
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      # TensorFlow's workers run in a network namespace, which Ubuntu forbids by default.
      - run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: .ci/run

  elsewhere:
    name: ${{ matrix.system }}, ${{ matrix.framework }}
    runs-on: ${{ matrix.system }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix: # MXNet has no build for either system
        system: [macos-15, windows-2025]
        framework: [pytorch, tensorflow]
    defaults:
      run:
        shell: bash
    env:
      FRAMEWORK: ${{ matrix.framework }}
      BIN: ${{ startsWith(matrix.system, 'windows') && '.venv/Scripts' || '.venv/bin' }}
      PYTHONUTF8: "1"
      D2L_LOCAL_OPEN_PORTS: "1" # these systems have no private networks for TensorFlow
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: python -m tools.setup_env --framework="$FRAMEWORK" --extra=marking
      # Some tests are of Linux alone. With CI set, their skips would be failures.
      - run: CI='' "$BIN/python" -m pytest -n 2 --dist=loadfile --framework="$FRAMEWORK"
