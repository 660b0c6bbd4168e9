# Step 1 of 2 for reviewing forks. It sees the pull request's code, and cannot write.
name: dpfix analyse

on: pull_request

permissions:
  contents: read
  pull-requests: read

jobs:
  analyse:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
        with:
          ref: ${{ github.event.pull_request.head.sha }}
          persist-credentials: false
      - uses: OWNER/dpfix@main
        with:
          args: --save ${{ runner.temp }}/review.json
      # Findings fail the step above, and must be handed on all the same.
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: dpfix-review
          path: ${{ runner.temp }}/review.json
          retention-days: 1
