from pathlib import Path

import pytest

_MODULES = ("lab", "trial", *(path.stem for path in Path(__file__).parent.glob("*_scenarios.py")))
pytest.register_assert_rewrite(*(f"tests.chaos.{name}" for name in _MODULES))
