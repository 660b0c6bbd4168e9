name: dpfix
description: Reviews a pull request for PyTorch code that runs on one GPU and breaks on several.
branding:
  icon: cpu
  color: orange

inputs:
  args:
    description: Options for `dpfix bot`, separated by spaces, such as `--exit-zero`.
    default: ""
  token:
    description: The token that reads the pull request and posts the review.
    default: ${{ github.token }}

runs:
  using: composite
  steps:
    - id: python
      uses: actions/setup-python@v6
      with:
        python-version: "3.11"

    # Outside the workspace and with -I, so that a pull request's own pip.py is never imported.
    - name: Install dpfix
      shell: bash
      working-directory: ${{ runner.temp }}
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
      run: |
        "$PYTHON" -I -m venv dpfix-venv
        dpfix-venv/bin/python -I -m pip install --quiet "$GITHUB_ACTION_PATH"

    - name: Review
      shell: bash
      env:
        GITHUB_TOKEN: ${{ inputs.token }}
        DPFIX_ARGS: ${{ inputs.args }}
      run: |
        read -r -a args <<< "${DPFIX_ARGS//$'\n'/ }"
        "$RUNNER_TEMP/dpfix-venv/bin/dpfix" bot "${args[@]}"
