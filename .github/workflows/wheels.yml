# Builds and tests the wheels, and publishes them for a tag such as v0.2.0.
# Not yet run: it has only been checked with actionlint.
name: Wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { machine: x86_64, runner: ubuntu-24.04 }
          - { machine: aarch64, runner: ubuntu-24.04-arm }
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - name: Make room for torch and its CUDA libraries
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup
      - run: ./dev wheel
      - name: Check that the tag is the version
        if: github.ref_type == 'tag'
        run: test -f "dist/torchcairn-${GITHUB_REF_NAME#v}.tar.gz"
      - run: ./dev test-install oldest middle newest
      - name: Keep one source archive
        if: matrix.machine != 'x86_64'
        run: rm dist/*.tar.gz
      - uses: actions/upload-artifact@v4
        with:
          name: dist-${{ matrix.machine }}
          path: dist/
          if-no-files-found: error

  # The index must trust this workflow for both projects, torchcairn and torchcairn-remote.
  publish:
    if: github.event_name == 'push'
    needs: build
    runs-on: ubuntu-24.04
    environment: release
    permissions:
      id-token: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          pattern: dist-*
          merge-multiple: true
          path: dist/
      - uses: pypa/gh-action-pypi-publish@release/v1
