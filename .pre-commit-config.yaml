repos:
  - repo: local
    hooks:
      - id: check
        name: ruff, mypy, tsc, eslint and prettier, as in CI
        entry: make check
        language: system
        pass_filenames: false
