name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  lint-and-docs:
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
      - run: make lint
      - run: make docs

  test:
    runs-on: ubuntu-latest
    timeout-minutes: 20
    strategy:
      fail-fast: false
      # The same versions as `make matrix`.
      matrix:
        python: ["3.11"]
        torch: ["2.10.0", "2.11.0", "2.12.1", "2.13.0", "2.14.1", "2.15.0", "2.16.0"]
        include:
          - python: "3.10"
            torch: "2.10.0"
            target: lowest
          - python: "3.15"
            torch: "2.16.0"
          # Without a compiler the install has no C extension, and Python checks every call.
          - python: "3.12"
            torch: "2.13.0"
            compiler: "false"
    env:
      CC: ${{ matrix.compiler || 'cc' }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
          cache: pip
      - run: make ${{ matrix.target || 'test long' }} TORCH=${{ matrix.torch }}
