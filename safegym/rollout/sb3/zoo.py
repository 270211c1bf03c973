"""What the RL Zoo stores beside a model about how to play it. Nothing here is unpickled or executed.

A run's folder holds ``ENV.zip``, ``best_model.zip`` and ``rl_model_N_steps.zip``, and a folder ``ENV`` with
``config.yml``, ``args.yml`` and ``vecnormalize.pkl``. On a model hub all of them lie side by side.
"""

import ast
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from safegym.core.errors import InputError, summarise
from safegym.core.options import whole_number
from safegym.rollout.sb3.preprocessing import MAX_FRAMES

_CONFIG = "config.yml"
_ARGUMENTS = "args.yml"
_MAX_BYTES = 1_000_000


@dataclass(frozen=True)
class ZooConfig:
    """``normalises`` is about observations. ``wrappers`` and ``env_options`` hold names."""

    path: Path
    normalises: bool
    scales_rewards_only: bool
    frame_stack: int
    wrappers: tuple[str, ...]
    env_options: tuple[str, ...]


class _Loader(yaml.SafeLoader):
    """Reads the Python objects in the Zoo's files as plain data."""


def _python_object(loader: _Loader, tag: str, node: Any) -> Any:
    if tag == "object/apply:collections.OrderedDict":
        (pairs,) = loader.construct_sequence(node, deep=True)
        return dict(pairs)
    if tag == "tuple":
        return loader.construct_sequence(node, deep=True)
    return tag.removeprefix("name:")


_Loader.add_multi_constructor("tag:yaml.org,2002:python/", _python_object)


def _holds_config(folder: Path) -> bool:
    return (folder / _CONFIG).is_file()


def final_model_in(folder: Path) -> Path | None:
    """Return the last model of a run, if ``folder`` is that of a run of the Zoo."""
    return next((model for model in sorted(folder.glob("*.zip")) if _holds_config(model.with_suffix(""))), None)


def _config_folder(model: Path) -> Path | None:
    if _holds_config(model.with_suffix("")):
        return model.with_suffix("")
    folders = [model.parent]
    if model.stem == "best_model" or model.stem.startswith("rl_model_"):
        folders += sorted(config.parent for config in model.parent.glob(f"*/{_CONFIG}"))
    # Any project may have a config.yml, so one that is not named after the model counts only with the Zoo's other file.
    return next((folder for folder in folders if _holds_config(folder) and (folder / _ARGUMENTS).is_file()), None)


def config_of(model: Path) -> ZooConfig | None:
    """Return the settings of the run that saved ``model``, if that was a run of the Zoo."""
    folder = _config_folder(model)
    if folder is None:
        return None
    path = folder / _CONFIG
    config = _read(path)
    arguments = _read(folder / _ARGUMENTS) if (folder / _ARGUMENTS).is_file() else {}
    normalises = _normalises_observations(config.get("normalize"), path)
    return ZooConfig(
        path=path,
        normalises=normalises,
        scales_rewards_only=bool(config.get("normalize")) and not normalises,
        frame_stack=whole_number(f"frame_stack in {path}", config.get("frame_stack") or 1, 1, MAX_FRAMES),
        wrappers=(*_names(config.get("env_wrapper")), *_names(config.get("vec_env_wrapper"))),
        env_options=_names(arguments.get("env_kwargs") or config.get("env_kwargs")),
    )


def _read(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise ValueError(f"it is larger than {_MAX_BYTES:,} bytes")
        settings = yaml.load(path.read_bytes(), _Loader)
    except (OSError, ValueError, TypeError, RecursionError, yaml.YAMLError) as error:
        raise InputError(f"cannot read the RL Zoo's {path}: {summarise(error)[:200]}") from error
    if not isinstance(settings, dict):
        raise InputError(f"cannot read the RL Zoo's {path}: it holds no settings by name")
    return settings


def _names(entry: Any) -> tuple[str, ...]:
    """Return the names in a name, in a mapping from names to values, or in a list of those."""
    names: list[str] = []
    for part in entry if isinstance(entry, list) else [entry]:
        if isinstance(part, dict):
            names += map(str, part)
        elif part:
            names.append(part if isinstance(part, str) else type(part).__name__)
    return tuple(names)


def _normalises_observations(setting: Any, path: Path) -> bool:
    """``normalize`` is a boolean, the keywords of ``VecNormalize``, or Python's text for those keywords."""
    if isinstance(setting, str):
        try:
            written = ast.parse(setting.strip(), mode="eval").body
            if isinstance(written, ast.Call):  # As in dict(norm_obs=True).
                setting = {keyword.arg: ast.literal_eval(keyword.value) for keyword in written.keywords}
            else:
                setting = ast.literal_eval(written)
        except (SyntaxError, ValueError, TypeError, RecursionError) as error:
            raise InputError(f"cannot read normalize in {path}: it may hold only plain values") from error
    return bool(setting.get("norm_obs", True) if isinstance(setting, dict) else setting)
