name: Full size

on:
  schedule:
    - cron: "17 3 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  linux:
    name: Linux, every notebook at the full size
    runs-on: ubuntu-24.04
    timeout-minutes: 150
    env:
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
      - run: make test FULL=1
