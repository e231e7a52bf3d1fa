name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ci-${{ github.ref }}
  cancel-in-progress: true

jobs:
  check:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Make room for torch, vLLM and the CUDA wheels
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - name: Install the Arm compiler, which .ci/run can do only as root
        run: sudo apt-get update -qq && sudo apt-get install -qq --no-install-recommends g++-aarch64-linux-gnu
      - run: .ci/run
