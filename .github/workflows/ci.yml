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
  # What .ci/run runs, whole and side by side, and the adapters' tests.
  gate:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        session: [lint, conformance, compile, tests, cpp, vllm, sglang, llama_cpp, adapters, faults]
    steps: &nox
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
          cache: pip
      - run: sudo apt-get update && sudo apt-get install -y nlohmann-json3-dev
        if: matrix.session == 'cpp'
      - run: ./nox -s ${{ matrix.session }}
      - uses: actions/upload-artifact@v4
        if: failure()
        with:
          name: failures-${{ matrix.session }}
          path: failures
          if-no-files-found: ignore

  weekly:
    if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
    runs-on: ubuntu-latest
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        session:
          [install, light, oldest, pretrained, long, vllm_long, sglang_long, vllm_bugs, sglang_bugs,
           llama_cpp_bugs, fuzz, mutation]
    steps: *nox
