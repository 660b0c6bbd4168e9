- id: dpfix
  name: dpfix
  description: Finds PyTorch code that runs on one GPU and breaks on several.
  entry: dpfix --force-exclude
  language: python
  types_or: [python, jupyter]
  # dpfix uses every core itself, and reads the files' shared context once.
  require_serial: true
  minimum_pre_commit_version: "2.9.2"
