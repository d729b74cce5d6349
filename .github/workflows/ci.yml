name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  lint:
    runs-on: ubuntu-latest
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: make lint docs

  real-nsq:
    name: NSQ, Python ${{ matrix.python }}, ${{ matrix.backend }}
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.10", backend: binary }
          - { python: "3.15", backend: binary }
          - { python: "3.14t", backend: binary }
          - { python: "3.15", backend: docker }
          - { python: "3.15", backend: compose }
    env:
      IMAGE: nsqio/nsq:v1.3.0
      BACKEND: ${{ matrix.backend }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - name: Put the programs of the official image on PATH
        run: |
          container=$(docker create "$IMAGE" /nsqd)
          docker cp "$container:/usr/local/bin" "$RUNNER_TEMP/nsq"
          docker rm "$container"
          echo "$RUNNER_TEMP/nsq" >> "$GITHUB_PATH"
      - if: matrix.backend != 'compose'
        run: make test ARGS="--require-nsq --nsq-backend=$BACKEND"
      - if: matrix.backend == 'compose'
        run: make integration ARGS=--require-nsq

  embedded:
    name: Embedded server, ${{ matrix.os }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        os: [macos-latest, windows-latest]
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      # The Makefile needs a POSIX layout of the environment, so these steps do without it.
      - run: python -m pip install --editable . --requirement requirements-dev.txt
      - run: python -m pytest --numprocesses=4 --dist=worksteal --nsq-backend=embedded
