# One hook, so that a commit is held to the same tools and versions as CI.
repos:
  - repo: local
    hooks:
      - id: lint
        name: make lint
        entry: make lint
        language: system
        types_or: [python, pyi, toml]
        pass_filenames: false
