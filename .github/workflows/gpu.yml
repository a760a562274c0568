name: GPU

# No pull request starts this, so a fork's code never reaches the self-hosted runner.
# To try a branch, start the workflow by hand.
on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: gpu-${{ github.ref }}

jobs:
  cuda:
    # Without a runner the job would wait for a day, and then fail.
    if: vars.HAS_GPU_RUNNER == 'true'
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 120
    defaults:
      run:
        shell: bash # which sets pipefail
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - run: nvidia-smi
      - run: make test-cuda
      - run: make gpu-report
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@b7c566a772e6b6bfb58ed0dc250532a479d7789f # v6.0.0
        with:
          name: gpu-report
          path: gpu-report.md
