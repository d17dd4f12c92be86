# The hooks run the tools in .venv, so they have the pinned versions that `make lint` has. Run `make lint` once first.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types: [python]
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        language: system
        files: ^airflow_agentrft/.*\.py$
        pass_filenames: false
      - id: import-contract
        name: import contract
        entry: .venv/bin/lint-imports
        language: system
        files: ^airflow_agentrft/.*\.py$
        pass_filenames: false
