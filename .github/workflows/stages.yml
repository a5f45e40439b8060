# This runs a pull request's code in the default branch's scope. No workflow of this repository
# restores a cache, so that code can reach none of them through one.
name: Stages

on:
  workflow_call:
    inputs:
      plan:
        type: string
        required: true

permissions:
  contents: read

jobs:
  stage:
    name: ${{ matrix.stage }}
    strategy:
      fail-fast: ${{ fromJSON(inputs.plan).fail_fast }}
      matrix:
        include: ${{ fromJSON(inputs.plan).jobs }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v6
        with:
          ref: ${{ fromJSON(inputs.plan).commit }}
          persist-credentials: false
      - if: matrix.stage == 'Ray'
        name: Allow network namespaces
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: .ci/run --stage-list "$STAGE"
        env:
          STAGE: ${{ matrix.stage }}
