# Builds the manual, runs the linters and the tests, and runs the demo on two versions of torch.
# Not yet run: it has only been checked with actionlint.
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
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      # The tools, the compiler's cache and the linters' results. Each commit adds to the last one's.
      - uses: actions/cache@v4
        with:
          path: |
            ~/.cache/torchcairn/*
            !~/.cache/torchcairn/packages
          key: dev-${{ hashFiles('environment.yml') }}-${{ github.sha }}
          restore-keys: dev-${{ hashFiles('environment.yml') }}-
      - run: .ci/run
      - uses: actions/upload-artifact@v4
        with:
          name: manual
          path: build/site/

  demo:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { torch: oldest, end: tail }
          - { torch: newest, end: head }
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - name: Make room for torch and its CUDA libraries
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup
      - run: ./dev wheel "$(grep '^[0-9]' tools/wheel/torch-versions.txt | ${{ matrix.end }} -n 1)"
      - run: ./dev test-install ${{ matrix.torch }}_demo
