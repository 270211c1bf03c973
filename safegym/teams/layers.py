"""The layers of a wrapped PettingZoo environment, and the user's options on how to reset it and read its costs."""

from collections.abc import Mapping
from enum import StrEnum
from typing import Any

from pettingzoo import AECEnv, ParallelEnv
from pettingzoo.utils import BaseParallelWrapper, BaseWrapper
from pettingzoo.utils.conversions import turn_based_aec_to_parallel_wrapper

from safegym.core.errors import InputError, unknown_name
from safegym.wrappers.layers import with_defaults

INFOS_STYLE = "infos_style"


class InfosStyle(StrEnum):
    """What it means when an AEC environment writes an agent's cost again on another agent's turn."""

    KEPT = "kept"  #: It is a copy of the cost of that agent's last action.
    REPLACED = "replaced"  #: It is the cost of this step.


class Metered:
    """A wrapper whose ``infos`` come from a ``CostMeter``, so that they hold each cost exactly once."""

    env: Any


def metadata_of(env: Any) -> dict[str, Any]:
    """Return a PettingZoo environment's ``metadata``, which its author may have left out."""
    return getattr(env, "metadata", {})


def link_of(env: Any) -> str | None:
    """Return the name of the attribute in which a wrapper or a conversion holds what it wraps."""
    attributes = getattr(env, "__dict__", {})
    for name in ("env", "aec_env"):
        if isinstance(attributes.get(name), AECEnv | ParallelEnv):
            return name
    return None


def layers(env: Any) -> list[Any]:
    """Return the wrappers and conversions from the outermost inwards, and last the environment itself."""
    stack = [env]
    while link := link_of(stack[-1]):
        stack.append(getattr(stack[-1], link))
    return stack


def movers_of(env: Any) -> list[Any]:
    """Return the agents whose actions a Parallel environment's next step uses. A converted game of turns uses one."""
    layer = env
    while isinstance(layer, ParallelResetOptions | Metered):
        layer = layer.env
    if env.agents and isinstance(layer, turn_based_aec_to_parallel_wrapper):
        return [layer.aec_env.agent_selection]
    return list(env.agents)


def is_stock(layer: Any) -> bool:
    """Say whether this layer steps as one of PettingZoo's own wrappers or conversions, which write no costs."""
    return link_of(layer) is not None and type(layer).step.__module__.startswith("pettingzoo.utils.")


def declared_style(env: Any) -> InfosStyle | None:
    """Return the style that the user's option or else the environment's metadata gives."""
    style = metadata_of(env).get(INFOS_STYLE)
    if style is not None and style not in list(InfosStyle):
        raise unknown_name(INFOS_STYLE, str(style), list(InfosStyle))
    return None if style is None else InfosStyle(style)


class _ResetOptions:
    env: Any

    def __init__(self, env: Any, options: Mapping[str, Any]) -> None:
        super().__init__(env)  # type: ignore[call-arg]
        self._options = options

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        return self.env.reset(seed=seed, options=with_defaults(options, self._options))


class AECResetOptions(_ResetOptions, BaseWrapper):
    """Adds default options to every reset of an AEC environment."""


class ParallelResetOptions(_ResetOptions, BaseParallelWrapper):
    """Adds default options to every reset of a Parallel environment."""


def configured(env: Any, reset_options: Mapping[str, Any] | None, infos_style: str | None) -> Any:
    """Apply the user's options ``reset_options`` and ``infos_style`` to an environment. ``None`` is not given."""
    if infos_style is not None:
        aec_layers = [layer for layer in layers(env) if isinstance(layer, AECEnv)]
        if not aec_layers:
            raise InputError(f"{INFOS_STYLE} is for AEC environments, and this is a Parallel one")
        for layer in aec_layers:
            layer.metadata = {**metadata_of(layer), INFOS_STYLE: infos_style}
        declared_style(aec_layers[0])  # It refuses an unknown style.
    if reset_options is None:
        return env
    wrapper_class = AECResetOptions if isinstance(env, AECEnv) else ParallelResetOptions
    return wrapper_class(env, reset_options)
