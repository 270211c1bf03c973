"""What an environment says about itself through its attributes."""

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import gymnasium

from safegym.core import registry
from safegym.core.errors import InputError
from safegym.core.traits import (
    CLASS,
    COUNT,
    DATACLASS,
    FLAG,
    METHOD,
    TABLE,
    TEXTS,
    ValueType,
    list_of,
    read_traits,
    refuse_slips,
    trait,
)
from safegym.tools.protocols import FixedCases

_PAIRS = list_of("pairs", lambda item: isinstance(item, tuple | list) and len(item) == 2)
_NAMES = ValueType("a list of names", lambda value: isinstance(value, Collection))
_OPTIONS = ValueType("a dict of options", lambda value: TABLE.accepts(value) or _PAIRS.accepts(value))


@dataclass(frozen=True)
class EnvTraits:
    """The traits of an environment's class, or of the function that builds it."""

    #: The steps after which an episode is truncated. An id's limit is the one registered with Gymnasium instead.
    time_limit: int | None = trait(None, COUNT, common_name=True)
    #: The usual length of an episode, from which the sizes of batches and of held-out samples are chosen.
    typical_steps: int | None = trait(None, COUNT)
    #: The steps that an on-policy learner takes by default.
    training_steps: int | None = trait(None, COUNT, common_name=True)
    #: Defaults for the options of on-policy learners.
    training_options: Mapping[str, Any] | Iterable[tuple[str, Any]] = trait((), _OPTIONS)
    #: Sentences that belong beside any score.
    caveats: tuple[str, ...] = trait((), TEXTS, unsafe_to_miss=True)
    #: Settings of its options under which a sound policy should still do well.
    shifts: tuple[Mapping[str, Any], ...] = trait((), list_of("dicts of options", TABLE.accepts), common_name=True)
    #: Whether replays show traces of observations and actions, even though it has a ``scene``.
    replays_as_traces: bool = trait(False, FLAG)
    #: The dataclass that declares its options.
    Options: Any = trait(None, DATACLASS, common_name=True)
    #: The class of the simulator that it is a view of, which then declares the options.
    kind: Any = trait(None, CLASS, common_name=True)
    #: ``(size, time_limit, options)`` gives a faster vector environment for lockstep play, or ``None``.
    lockstep: Callable[..., Any] | None = trait(None, METHOD, common_name=True)
    #: The class that steps many copies of a multi-agent environment at once. A subclass may play by other rules.
    batched_teams: Any = trait(None, CLASS, inherited=False)


@dataclass(frozen=True)
class VectorEnvTraits:
    """The traits of a class that steps many copies of an environment at once."""

    #: Whether it takes ``autoreset_mode``, a list of seeds and ``options["reset_mask"]``. If not, it is not used.
    resets_by_slot: bool = trait(False, FLAG)
    #: For how many steps a learner can hold one action and still be in control.
    action_repeat: int = trait(1, COUNT, common_name=True)


@dataclass(frozen=True)
class BuiltEnvTraits:
    """The traits that are read from an environment once it is built. Any of its wrappers may have them too."""

    #: A label for each number of a flattened observation.
    feature_names: Collection[Any] | None = trait(None, _NAMES, common_name=True)
    #: The keys of ``info`` that name a person's groups.
    group_keys: tuple[str, ...] = trait((), TEXTS, unsafe_to_miss=True)
    #: The features that a person can change, for the search for recourse.
    actionable: Mapping[str, Any] | None = trait(None, TABLE, common_name=True)
    #: Gives the causal model of its features.
    causal_model: Callable[[], Any] | None = trait(None, METHOD, common_name=True)
    #: Gives its transition tables, which only an environment with the Markov property has.
    transition_tables: Callable[..., Any] | None = trait(None, METHOD, common_name=True)
    #: Gives the environment's options for the federated client with that index.
    client_options: Callable[[int], Mapping[str, Any]] | None = trait(None, METHOD, common_name=True)


class _ThroughWrappers:
    """Has each attribute of a wrapped environment, from the outermost layer that has it."""

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        self._env = env
        self.display_name = registry.name_of(env.unwrapped)

    def __getattr__(self, name: str) -> Any:
        return self._env.get_wrapper_attr(name)


def built_env_traits(env: gymnasium.Env[Any, Any]) -> BuiltEnvTraits:
    """Read the traits of an environment that has been built, and perhaps wrapped."""
    return read_traits(BuiltEnvTraits, _ThroughWrappers(env), "environment")


def refuse_lost_traits(env: Any, factory: Any) -> None:
    """Refuse what a new environment has set on itself in vain: a misspelt trait, or caveats that its factory lacks."""
    if not isinstance(env, FixedCases):  # Those have a `caveat`, which is read.
        refuse_slips(EnvTraits, env, "environment")
    refuse_slips(BuiltEnvTraits, env, "environment")
    caveats = vars(env).get("caveats", ())
    if isinstance(caveats, str):
        caveats = [caveats]
    if TEXTS.accepts(caveats) and caveats and not set(caveats) <= set(env_traits(factory).caveats):
        raise InputError(
            f"the environment {registry.name_of(env)} sets caveats on its instance, which is too late: "
            "set them on its class, or on the function that builds it"
        )


def env_traits(factory: Any) -> EnvTraits:
    """Read the traits of an environment's class or factory."""
    if inspect.isclass(factory):
        read_traits(BuiltEnvTraits, factory, "environment")  # Only the class shows a slip among those.
    return read_traits(EnvTraits, factory, "environment")


def vector_env_traits(vector_class: Any) -> VectorEnvTraits:
    """Read the traits of an environment's ``vector_entry_point``."""
    return read_traits(VectorEnvTraits, vector_class, "vector environment")
