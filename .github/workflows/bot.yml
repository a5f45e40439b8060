# Only `command` and `report` can write, and they run nothing but the default branch's code.
name: Bot
run-name: /bot on pull request ${{ github.event.issue.number }}

on:
  issue_comment:
    types: [created]

permissions: {}

jobs:
  command:
    if: github.event.issue.pull_request && startsWith(github.event.comment.body, '/bot')
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    permissions:
      actions: write
      contents: read
      pull-requests: write
      statuses: write
    outputs:
      plan: ${{ steps.bot.outputs.plan }}
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - id: bot
        run: python3 .ci/bot.py command
        env:
          GITHUB_TOKEN: ${{ github.token }}
          GPU_RUNNERS: ${{ vars.GPU_RUNNERS }}

  stages:
    needs: command
    if: needs.command.outputs.plan
    permissions:
      contents: read
    uses: ./.github/workflows/stages.yml
    with:
      plan: ${{ needs.command.outputs.plan }}

  report:
    needs: [command, stages]
    if: always() && needs.command.outputs.plan
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    permissions:
      actions: read
      contents: read
      pull-requests: write
      statuses: write
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - run: python3 .ci/bot.py report
        env:
          GITHUB_TOKEN: ${{ github.token }}
          PLAN: ${{ needs.command.outputs.plan }}
