name: Post-merge

on:
  push:
    branches: [main]

permissions:
  contents: read

jobs:
  plan:
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    outputs:
      plan: ${{ steps.bot.outputs.plan }}
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - id: bot
        run: python3 .ci/bot.py post-merge
        env:
          GPU_RUNNERS: ${{ vars.GPU_RUNNERS }}

  stages:
    needs: plan
    uses: ./.github/workflows/stages.yml
    with:
      plan: ${{ needs.plan.outputs.plan }}
