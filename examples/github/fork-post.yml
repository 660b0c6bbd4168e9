# Step 2 of 2 for reviewing forks. It can write, so it checks out nothing.
name: dpfix post

on:
  workflow_run:
    workflows: [dpfix analyse]
    types: [completed]

permissions:
  actions: read
  pull-requests: write

concurrency:
  group: dpfix-${{ github.event.workflow_run.head_repository.full_name }}-${{ github.event.workflow_run.head_branch }}

jobs:
  post:
    if: contains(fromJSON('["success", "failure"]'), github.event.workflow_run.conclusion)
    runs-on: ubuntu-latest
    steps:
      - uses: actions/download-artifact@v5
        with:
          name: dpfix-review
          path: ${{ runner.temp }}/untrusted
          run-id: ${{ github.event.workflow_run.id }}
          github-token: ${{ github.token }}
      - uses: OWNER/dpfix@main
        with:
          args: --load ${{ runner.temp }}/untrusted/review.json --exit-zero
