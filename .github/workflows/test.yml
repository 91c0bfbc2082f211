name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
        python: ["3.13"]
        torch: ["torch torchvision"]
        include:
          - os: ubuntu-latest
            python: "3.10"
            torch: "torch==2.6.0 torchvision==0.21.0"
          # Its default start method is forkserver.
          - os: ubuntu-latest
            python: "3.14"
            torch: "torch torchvision"
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: python -m pip install ${{ matrix.torch }} -e ".[test]"
      - run: python -m pytest -q -n 2 -m "not examples"
      - run: python -m pytest -q -m examples
        if: runner.os == 'Linux'
      - run: python -m loadtune demo

  # As a user installs it: with no extras, and run outside the checkout.
  install:
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: python -m pip install .
      - run: loadtune demo
        working-directory: ${{ runner.temp }}

  lint:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make lint
