# The linters of `make lint`, from the environment that `make test` creates, so that their versions are those of CI.
minimum_pre_commit_version: "4.4.0"
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --force-exclude
        language: unsupported
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: unsupported
        types: [python]
      - id: lint-imports
        name: import-linter
        entry: .venv/bin/lint-imports --no-cache
        language: unsupported
        files: ^(src/.*\.py|pyproject\.toml)$
        pass_filenames: false
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        language: unsupported
        files: ^(src/.*\.py|pyproject\.toml)$
        pass_filenames: false
