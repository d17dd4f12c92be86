"""Composes the overrides with verl's own config files, as the trainer will. This needs Hydra, and not verl."""

from __future__ import annotations

import difflib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from airflow_agentrft.errors import InvalidInputError, MissingExtraError
from airflow_agentrft.jobs.requests.verl.overrides import Settings, overrides_of

_TOP_FILE = "ppo_trainer.yaml"


def compose(folder: Path, settings: Settings) -> dict[str, Any]:
    """The whole configuration by dotted key. Raises one InvalidInputError that lists every unknown key."""
    if not (folder / _TOP_FILE).is_file():
        raise InvalidInputError(f"verl_config_dir must be a copy of verl/trainer/config. {folder} has no {_TOP_FILE}.")
    # Some settings, such as model_engine, choose a config file and so decide which keys exist. Apply those first.
    choices = {key: setting for key, setting in settings.items() if (folder / key.partition("@")[0]).is_dir()}
    defaults = _composed(folder, choices)
    problems = [
        problem
        for key, setting in settings.items()
        if key not in choices and (problem := _problem(key, setting.prefix, setting.value, defaults))
    ]
    if problems:
        raise InvalidInputError(problems)
    return _composed(folder, settings)


def _problem(key: str, prefix: str, value: Any, defaults: dict[str, Any]) -> str | None:
    if key not in defaults:
        in_list = key.rpartition(".")[2].isdigit()
        if prefix or in_list:
            return None
        close = difflib.get_close_matches(key, defaults, n=1, cutoff=0.8)
        return f"verl has no setting {key}. " + (f"Did you mean {close[0]}?" if close else f"To add it, write +{key}.")
    if prefix == "+":
        return f"verl has the setting {key} already. Remove the +."
    if f"reward.{key}" in defaults:
        return f"verl accepts {key} but no longer reads it. Use reward.{key}."
    if isinstance(defaults[key], int | float) and isinstance(value, str) and "${" not in value:
        return (
            f"{key} is the text {value!r}, where verl's default is {defaults[key]!r}. "
            "A template gives text unless the DAG has render_template_as_native_obj=True."
        )
    return None


def _composed(folder: Path, settings: Settings) -> dict[str, Any]:
    try:
        import hydra
        from omegaconf.errors import OmegaConfBaseException
    except ImportError:
        raise MissingExtraError.of("verl", "verl_config_dir") from None
    try:
        with hydra.initialize_config_dir(str(folder.absolute()), version_base=None):
            return dict(_flattened(hydra.compose(_TOP_FILE, overrides_of(settings)), ""))
    except (hydra.errors.HydraException, OmegaConfBaseException) as error:
        raise InvalidInputError(f"Hydra refuses config: {' '.join(str(error).split())[:500]}") from None


def _flattened(node: Any, parent: str) -> Iterator[tuple[str, Any]]:
    from omegaconf import DictConfig, OmegaConf
    from omegaconf.errors import InterpolationKeyError, InterpolationResolutionError

    for name in node:
        try:
            value = None if OmegaConf.is_missing(node, name) else node[name]
        except InterpolationKeyError:
            raise
        except InterpolationResolutionError:  # It needs the job's environment, or a value that verl fills in.
            value = None
        yield f"{parent}{name}", value
        if isinstance(value, DictConfig):
            yield from _flattened(value, f"{parent}{name}.")
