# This workflow has not run on GitHub. Each job calls the `make` targets that a contributor runs.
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

env:
  AWS_EC2_METADATA_DISABLED: "true"

jobs:
  test:
    name: Python ${{ matrix.python }}, Airflow ${{ matrix.airflow }}
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.12", "3.13", "3.14"]
        airflow: ["3.4"]
        target: [test]
        include:
          # constraints-oldest.txt pins Airflow 3.3.1 and the floor of every other direct dependency.
          - {python: "3.11", airflow: "3.3", target: test-oldest}
          - {python: "3.12", airflow: "3.3", target: test-oldest}
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: make ${{ matrix.target }} PYTEST_ARGS=--thorough

  check:
    name: make ${{ matrix.target }}
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        target: [check-constraints, docs, test-ui, test-examples, chaos]
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0 # The chaos run installs release 0.2 from the history.
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - if: matrix.target == 'chaos'
        run: sudo apt-get update && sudo apt-get install -y postgresql redis-server
      - run: make ${{ matrix.target }}
