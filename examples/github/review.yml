# Reviews each pull request. One from a fork gets annotations and a step summary instead.
name: dpfix

on: pull_request

permissions:
  contents: read
  pull-requests: write

concurrency:
  group: dpfix-${{ github.event.pull_request.number }}
  cancel-in-progress: true

jobs:
  review:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
        with:
          ref: ${{ github.event.pull_request.head.sha }}
          persist-credentials: false
      - uses: OWNER/dpfix@main
