# Lists the findings of the whole repository under Security, Code scanning.
name: dpfix code scanning

on:
  push:
    branches: [main]

permissions:
  actions: read # the upload needs this in a private repository
  contents: read
  security-events: write

jobs:
  scan:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: pipx install git+https://github.com/OWNER/dpfix
      - run: dpfix --exit-zero --output-format sarif > dpfix.sarif
      # A file that could not be analysed fails the step above. The other results still count.
      - if: ${{ !cancelled() }}
        uses: github/codeql-action/upload-sarif@v4
        with:
          sarif_file: dpfix.sarif
