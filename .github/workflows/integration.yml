name: Integration

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  integration:
    name: ${{ matrix.check.name }}, Python ${{ matrix.python }}
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.12"] # megatron-core 0.16.1 and 0.19.2
        check:
          - name: PPO step over layouts, and exact mode
            make: test ARGS=packages/rl-megatron
          - name: Leaves beside Megatron, public API and docs
            make: test ARGS=--ignore=packages/rl-megatron
          - name: Install from wheels with pip
            make: check-pip
          - name: Install from git with uv
            make: check-git
    env:
      UV_PYTHON: ${{ matrix.python }}
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
          fetch-depth: 0 # uv clones this clone, which a shallow one would not allow
      - uses: actions/setup-python@a309ff8b426b58ec0e2a45f0f869d46889d02405 # v6.2.0
        with:
          python-version: ${{ matrix.python }}
      - run: make ${{ matrix.check.make }} PYTHON=${{ matrix.python }}

  arm:
    name: The same digests on aarch64, Python ${{ matrix.python }}
    runs-on: ubuntu-24.04-arm
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.12"]
    env:
      UV_PYTHON: ${{ matrix.python }}
      TESTS: >-
        packages/rl-megatron/tests/test_megatron_portable.py
        packages/rl-megatron/tests/test_megatron_kernels.py
        packages/rl-megatron/tests/test_megatron_exact.py
        packages/rl-attention packages/rl-detcollective packages/rl-ppo-fused
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - uses: actions/setup-python@a309ff8b426b58ec0e2a45f0f869d46889d02405 # v6.2.0
        with:
          python-version: ${{ matrix.python }}
      - run: make test ARGS="$TESTS"
