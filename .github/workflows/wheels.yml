# Builds and tests the wheels. This workflow has been checked with actionlint, but has not run yet.
name: Wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  sdist:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: pipx run build --sdist
      - uses: actions/upload-artifact@v4
        with:
          name: sdist
          path: dist/*.tar.gz

  wheels:
    needs: sdist
    strategy:
      fail-fast: false
      matrix:
        os: [macos-15, ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    steps:
      - uses: actions/download-artifact@v5
        with:
          name: sdist
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      # The settings are in pyproject.toml.
      - run: pipx run "cibuildwheel~=3.1" --output-dir wheelhouse jax_ane-*.tar.gz
      - uses: actions/upload-artifact@v4
        with:
          name: wheels-${{ matrix.os }}
          path: wheelhouse/*.whl
      # A hosted runner is a virtual machine with no Neural Engine, so this shows that jax_ane finds that out, says so
      # and runs on the emulator with Apple's BLAS.
      - name: jax-ane doctor
        if: runner.os == 'macOS'
        run: |
          python -m pip install wheelhouse/*-abi3-*.whl
          jax-ane doctor
