"""Airflow's Variables, for tests that call an operator without Airflow."""

from airflow.sdk import Variable


def fake_variables(patch, held=None):
    """Returns the dict that holds them."""
    held = {} if held is None else held
    patch.setattr(Variable, "keys", lambda prefix: [key for key in held if key.startswith(prefix)])
    patch.setattr(Variable, "get", lambda key, default=None: held.get(key, default))
    patch.setattr(Variable, "set", lambda key, value, description: held.update({key: value}))
    patch.setattr(Variable, "delete", held.pop)
    return held
