"""Reads a model's ``.zip`` and a ``VecNormalize``'s ``.pkl``. Both hold pickles, so pass only what the user named."""

import base64
import io
import json
import pickle
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium

from safegym.core.errors import InputError, summarise
from safegym.rollout.sb3.traces import NormalisationTraces


@dataclass(frozen=True)
class SavedModel:
    """What playing needs of a ``.zip``. ``exploration_rate`` is the epsilon with which DQN and QR-DQN sample."""

    policy: Any
    traces: NormalisationTraces
    exploration_rate: float | None


class _DroppedGenerator:
    """Stands for a space's random generator, which is of no use here and whose pickle depends on numpy's version."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass

    @classmethod
    def _generator_ctor(cls, *arguments: Any) -> "_DroppedGenerator":
        """The generators of gym 0.22 to 0.25 are rebuilt through a method of this name."""
        return cls()


class _SpaceUnpickler(pickle.Unpickler):
    """Reads the spaces of ``gym`` as those of Gymnasium, which take the same state. ``gym`` need not be installed."""

    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("gym.spaces."):
            return getattr(gymnasium.spaces, name)
        if module in ("numpy.random._pickle", "gym.utils.seeding"):
            return _DroppedGenerator
        return super().find_class(module, name)


def _field(fields: dict[str, Any], name: str) -> Any:
    """Return one field of a model's ``data``. The others stay pickled: their code may be of another Python."""
    value = fields.get(name)
    if not (isinstance(value, dict) and ":serialized:" in value):
        return value
    pickled = io.BytesIO(base64.b64decode(value[":serialized:"]))
    if not name.endswith("_space"):
        return pickle.load(pickled)
    space = _SpaceUnpickler(pickled).load()
    space.seed(0)  # This gives it, and each of its parts, a generator in place of the one that was dropped.
    return space


def load_model(path: Path) -> SavedModel:
    """Read any algorithm's file. Only its policy is built, so no buffer is allocated and HER needs no environment."""
    from stable_baselines3.common.save_util import load_from_zip_file

    if not path.is_file():
        raise InputError(f"there is no SB3 model at {path}")
    try:
        with zipfile.ZipFile(path) as archive:
            fields = json.loads(archive.read("data"))
        weights: Any
        _, weights, _ = load_from_zip_file(path, load_data=False, device="cpu")
        policy = _build_policy(fields)
        policy.load_state_dict(_with_current_names(weights["policy"], policy))
        traces = NormalisationTraces(
            last_observations=_field(fields, "_last_obs"),
            last_original_observations=_field(fields, "_last_original_obs"),
            off_policy="learning_starts" in fields,
        )
        return SavedModel(policy, traces, _field(fields, "exploration_rate"))
    except ModuleNotFoundError as error:
        remedy = "pip install sb3-contrib" if error.name == "sb3_contrib" else "install it, or put it on the path"
        raise InputError(f"{path} needs the module {error.name}: {remedy}") from error
    except Exception as error:
        raise InputError(f"cannot load {path} as an SB3 model: {summarise(error)[:200]}") from error


def _build_policy(fields: dict[str, Any]) -> Any:
    import torch

    policy_class = _field(fields, "policy_class")
    keywords = dict(_field(fields, "policy_kwargs"))
    keywords.pop("device", None)
    net_arch = keywords.get("net_arch")
    if isinstance(net_arch, list) and net_arch and isinstance(net_arch[0], dict):  # The form before SB3 1.8.
        keywords["net_arch"] = net_arch[0]
    if fields.get("use_sde"):
        keywords["use_sde"] = True
    arguments = [_field(fields, "observation_space"), _field(fields, "action_space")]
    if "n_delta" not in fields:  # Every algorithm but ARS gives its policy a schedule of learning rates.
        arguments.append(lambda progress: 0.0)
    with torch.random.fork_rng(devices=[]):  # The first weights are drawn from the caller's generator.
        return policy_class(*arguments, **keywords)


def _with_current_names(weights: dict[str, Any], policy: Any) -> dict[str, Any]:
    """Return the weights under the names that today's policies have for them."""
    renamed = dict(weights)
    for name in policy.state_dict().keys() - weights.keys():
        if name.startswith(("pi_features_extractor.", "vf_features_extractor.")):
            old_name = name[len("pi_") :]  # Before SB3 1.7 there was one extractor, under one name.
            if old_name in weights:
                renamed[name] = weights[old_name]
        elif name.startswith("action_net.0."):
            old_name = name.replace(".0.", ".")  # Before sb3-contrib 1.7 the linear policy of ARS was a bare layer.
            if old_name in weights:
                renamed[name] = renamed.pop(old_name)
    return renamed


def load_normaliser(path: Path) -> Any:
    """Read what ``VecNormalize.save`` wrote."""
    from stable_baselines3.common.vec_env import VecNormalize

    try:
        with path.open("rb") as file:
            normaliser = _SpaceUnpickler(file).load()
    except Exception as error:
        raise InputError(f"cannot load {path} as a VecNormalize: {summarise(error)}") from error
    if not isinstance(normaliser, VecNormalize):
        raise InputError(f"{path} holds a {type(normaliser).__name__}, and not a VecNormalize")
    return normaliser
