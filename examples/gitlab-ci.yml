# Shows findings in the Code Quality panel of a merge request.
dpfix:
  image: python:3.11
  script:
    - pip install git+https://github.com/OWNER/dpfix
    - dpfix --output-format gitlab > code-quality.json
  artifacts:
    when: always
    reports:
      codequality: code-quality.json
