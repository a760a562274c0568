name: Packages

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
  lint:
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - uses: actions/setup-python@a309ff8b426b58ec0e2a45f0f869d46889d02405 # v6.2.0
        with:
          python-version: "3.11"
      - name: Install actionlint
        run: |
          go install github.com/rhysd/actionlint/cmd/actionlint@v1.7.12
          echo "$(go env GOPATH)/bin" >> "$GITHUB_PATH"
      - run: make lint

  wheel:
    name: ${{ matrix.package }}, Python ${{ matrix.python }}, ${{ matrix.versions }}
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        package:
          - rl-attention
          - rl-clients
          - rl-cp
          - rl-detcollective
          - rl-dpsched
          - rl-envs
          - rl-megatron
          - rl-ppo-fused
          - rl-testing
        python: ["3.11", "3.12"]
        # Of torch, and of every other direct dependency.
        versions: [lowest, newest]
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - uses: actions/setup-python@a309ff8b426b58ec0e2a45f0f869d46889d02405 # v6.2.0
        with:
          python-version: ${{ matrix.python }}
      # This leaves out the tests marked slow, which slow.yml runs.
      - run: >-
          make check-wheels PACKAGES=${{ matrix.package }}
          PYTHON=${{ matrix.python }} VERSIONS=${{ matrix.versions }}
