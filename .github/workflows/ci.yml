name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 3 * * 1"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  # The weekly run, and one started by hand, add the extended tests.
  # .ci/run expects to be root on Debian.
  linux:
    runs-on: ubuntu-latest
    container:
      image: python:3.11-bookworm
      options: --privileged # the software GPUs' tree is entered through a mount namespace
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: .ci/run ${{ contains(fromJSON('["schedule", "workflow_dispatch"]'), github.event_name) && '--all' || '' }}

  desktop:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
      - run: python -m pip install --editable '.[test]'
      - run: harness devices
      # Without CI, a test that needs an extra or one of Linux's toolchains skips and says so.
      # A hosted Mac lists an MPS device that cannot allocate, and the slow tests build with MSVC.
      - run: env -u CI python -m pytest -m 'not gpu and not slow'
