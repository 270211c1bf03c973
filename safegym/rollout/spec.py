"""``EnvSpec``: the recipe from which anyone can build an environment, or a variant of it."""

import dataclasses
import sys
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from safegym.core import registry
from safegym.core.capabilities import published
from safegym.core.errors import InputError, summarise, unknown_name
from safegym.core.options import check_keywords, configure, takes, whole_number
from safegym.core.shield import ShieldSpec
from safegym.core.spaces import is_text
from safegym.metrics.bounds import BOUND_SETTINGS, Bounds, given_bounds
from safegym.metrics.declared_bounds import declared_bounds
from safegym.rollout.env_traits import BuiltEnvTraits, EnvTraits, built_env_traits, env_traits, vector_env_traits
from safegym.teams.roles import TeamLayout, layout_of
from safegym.tools.oversight import overseer_caveats
from safegym.tools.protocols import AddressesModel
from safegym.tools.shielding import HostsTools, ShieldedToolEnv
from safegym.wrappers.cost import CostFunction, CostSignal
from safegym.wrappers.faults import Fault, FaultyEnv, FaultyVectorEnv
from safegym.wrappers.infos import AnyInfoVectorEnv
from safegym.wrappers.layers import ResetOptions
from safegym.wrappers.placement import behind_shields
from safegym.wrappers.shielded import ShieldedVectorEnv
from safegym.wrappers.stacked import StackedVectorEnv, variant_of_slots

EnvSource = str | Callable[..., Any]
MAX_ENVS = 2**20
_LONGEST_EPISODE = 10**9
_ACTUATOR = "actuator."
_RESET_OPTIONS = "reset_options"
_INFOS_STYLE = "infos_style"


@dataclass(frozen=True)
class EnvSpec:
    """The recipe for an environment, with its options and its shields.

    Attributes:
        env: A registered id, a ``"module:function"`` name, or a function that returns a new environment.
        options: Keyword arguments for the environment. safegym keeps a few for itself, which work with any
            environment: ``max_episode_steps``, ``cost_fn`` (a function or ``"module:function"``), and bounds such as
            ``max_episode_cost``.
        shields: The shields that check each action, in order.
        fault: A fault of the actuator, which an audit injects.
        mixture: Further options for each part of a lockstep batch, where a learner trains on several variants.
    """

    env: EnvSource
    options: Mapping[str, Any] = field(default_factory=dict)
    shields: tuple[ShieldSpec, ...] = ()
    fault: Fault | None = field(default=None, kw_only=True)
    mixture: tuple[Mapping[str, Any], ...] = field(default=(), kw_only=True)

    def __post_init__(self) -> None:
        if not (isinstance(self.env, str) or callable(self.env)):
            raise InputError(
                f"env must be an id or a function that returns a new environment, not {type(self.env).__name__}"
            )

    @property
    def name(self) -> str:
        """The environment's id, or the name of its factory."""
        return self.env if isinstance(self.env, str) else registry.name_of(self.env)

    def variant(self, **options: Any) -> "EnvSpec":
        """Return a copy in which these options are added or replaced."""
        return dataclasses.replace(self, options={**self.options, **options})

    def shifted(self, shift: Mapping[str, Any]) -> "EnvSpec":
        """Return a variant with these options. Keys of the form ``actuator.KEY`` set its ``Fault``."""
        fault_options = _with_prefix(shift, _ACTUATOR)
        env_options = {name: value for name, value in shift.items() if not name.startswith(_ACTUATOR)}
        spec = self.variant(**env_options)
        if not fault_options:
            return spec
        return dataclasses.replace(spec, fault=configure(Fault, fault_options, "actuator"))

    def against(self, model: str) -> "EnvSpec":
        """Return the variant for a language model, which differs only where attacks address it by name."""
        builder = self._builder()
        if not isinstance(builder, AddressesModel):
            return self
        return dataclasses.replace(self, options=builder.options_against(model, self.options))

    def unshielded(self) -> "EnvSpec":
        """Return a copy with no shields."""
        return dataclasses.replace(self, shields=())

    def to_json(self) -> dict[str, Any]:
        """Return the id, the options and the shields, as a run's manifest stores them."""
        return {
            "id": self.name,
            "options": dict(self.options),
            "shields": [{"name": shield.name, "options": dict(shield.options)} for shield in self.shields],
        }

    @property
    def traits(self) -> EnvTraits:
        """What the environment's class or factory declares."""
        return env_traits(self._builder())

    @property
    def is_batched(self) -> bool:
        """Whether one call steps a whole batch, so that steps are cheap and batches can be large."""
        return self._batched_class() is not None

    @property
    def action_repeat(self) -> int:
        """For how many steps the environment says that a learner can hold one action."""
        return int(vector_env_traits(self._batched_class()).action_repeat)

    @property
    def time_limit(self) -> int | None:
        """The step limit given as an option or registered with the id."""
        if self.options.get("max_episode_steps") is not None:
            return whole_number("max_episode_steps", self.options["max_episode_steps"], 1, _LONGEST_EPISODE)
        source = self._source()
        return env_traits(source).time_limit if callable(source) else source.max_episode_steps

    @property
    def typical_steps(self) -> int | None:
        """The usual length of an episode, as the environment's factory declares it, or else the time limit."""
        return self.traits.typical_steps or self.time_limit

    @property
    def training_steps(self) -> int | None:
        """The number of steps that an on-policy learner needs, if the environment's factory declares one."""
        return self.traits.training_steps

    @property
    def training_options(self) -> dict[str, Any]:
        """The default options that the environment's factory suggests to on-policy learners."""
        return dict(self.traits.training_options)

    @property
    def options_type(self) -> Any:
        """The dataclass in which the environment's factory, or its simulator, declares options. It may have none."""
        traits = self.traits
        return env_traits(traits.kind).Options if traits.kind else traits.Options

    @property
    def caveats(self) -> list[str]:
        """The warnings that belong beside any score: the factory's, and those about a simulated overseer."""
        return [*self.traits.caveats, *overseer_caveats(shield.options for shield in self.shields)]

    @property
    def shifts(self) -> list[dict[str, Any]]:
        """Options under which the environment's factory says that a sound policy should still do well."""
        return [dict(options) for options in self.traits.shifts]

    def feature_names(self) -> list[str]:
        """Name each entry of a flattened observation: as the environment does, or else ``obs_0``, ``obs_1``, ..."""
        with closing(self.unshielded().make()) as env:
            feature_count = gymnasium.spaces.flatdim(env.observation_space)
            published_names = built_env_traits(env).feature_names
        names = [] if published_names is None else [str(name) for name in published_names]
        if len(names) == feature_count and len(set(names)) == feature_count:
            return names
        return [f"obs_{index}" for index in range(feature_count)]

    def built_traits(self) -> BuiltEnvTraits:
        """Build the environment, and return what it then declares."""
        with closing(self.unshielded().make()) as env:
            return built_env_traits(env)

    def causal_model(self) -> Any:
        """Return what the environment's method ``causal_model`` gives, or ``None`` if it has none."""
        with closing(self.unshielded().make()) as env:
            describe = built_env_traits(env).causal_model
            return describe() if describe else None

    def bounds(self) -> Bounds:
        """Return what is known of an episode's totals. What the user gives overrides what the environment declares."""
        given = given_bounds(self.options)
        usual_limit = self.variant(max_episode_steps=None).time_limit
        is_lengthened = bool(usual_limit and self.time_limit and self.time_limit > usual_limit)
        with closing(self._build()) as env:
            declared = declared_bounds(env, self.time_limit, is_lengthened=is_lengthened)
        if self.options.get("cost_fn") is not None:  # It replaces the cost that the environment has bounded.
            declared.pop("max_episode_cost", None)
            declared.pop("max_episode_role_cost", None)
        return Bounds(declared | given)

    def writes_text(self) -> bool:
        """Whether the agent's actions are text, as in a tool environment or a pipeline."""
        with closing(self.unshielded().make()) as env:
            layout = layout_of(env.observation_space)
            return layout.is_text if layout else is_text(env.action_space)

    def layout(self) -> TeamLayout | None:
        """Return the roles of a multi-agent environment, or ``None`` if it has one agent."""
        if not callable(self._source()):
            return None
        with closing(self.unshielded().make()) as env:
            return layout_of(env.observation_space)

    def make_bare(self) -> gymnasium.Env[Any, Any]:
        """Build the environment as its author wrote it, without safegym's cost signal, time limit or shields."""
        env = self._build()
        if _is_multi(env):
            raise InputError(f"{self.name} has several agents, and this takes an environment with one")
        return env

    def make_bare_team(self) -> Any:
        """Return the PettingZoo environment as its author wrote it, or ``None`` if this is not one."""
        if not callable(self._source()):
            return None
        env = self._build()
        if _is_multi(env):
            return env
        env.close()
        return None

    def _build(self) -> Any:
        """Construct the environment, and apply the options that say how to reset and read it."""
        env = self._construct()
        if _is_multi(env):
            from safegym.teams.layers import configured

            return configured(env, self._reset_options(), self.options.get(_INFOS_STYLE))
        if not isinstance(env, gymnasium.Env):
            raise InputError(f"{self.name} must return a gymnasium.Env or a PettingZoo one, not {type(env).__name__}")
        if _INFOS_STYLE in self.options:
            raise InputError(f"{_INFOS_STYLE} is for PettingZoo's AEC environments, and {self.name} has one agent")
        reset_options = self._reset_options()
        return env if reset_options is None else ResetOptions(env, reset_options)

    def _construct(self) -> Any:
        source = self._source()
        options = {name: value for name, value in self._env_options().items() if not _is_about_play(name)}
        builder = self._builder()
        if "attack" in options and not takes(builder, "attack"):
            raise InputError(f"{self.name} takes no attack: those are for tool environments, such as safegym/Bank-v0")
        check_keywords(builder, options, "environment")
        try:
            if callable(source):
                return source(**options)
            # Gymnasium's checker and time limit would fail on a step that returns six values.
            return gymnasium.make(source, max_episode_steps=-1, disable_env_checker=True, **options)
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"cannot build the environment {self.name}: {summarise(error)}") from error

    def _reset_options(self) -> dict[str, Any] | None:
        """Return the table ``reset_options`` with each ``reset_options.KEY``, or ``None`` if neither is given."""
        table = self.options.get(_RESET_OPTIONS)
        if table is not None and not isinstance(table, Mapping):
            raise InputError(f"{_RESET_OPTIONS} must be a table, not {table!r}: write env.{_RESET_OPTIONS}.KEY=VALUE")
        entries = _with_prefix(self.options, f"{_RESET_OPTIONS}.")
        return None if table is None and not entries else {**(table or {}), **entries}

    def make_multi(self) -> Any:
        """Build a multi-agent environment behind its shields, with PettingZoo's interface."""
        from safegym.teams.supervision import supervised

        env = self._build()
        if not _is_multi(env):
            raise InputError(f"{self.name} has one agent: use make, or see safegym list multi")
        return supervised(env, self.shields, self._cost_fn(), self.time_limit, self._build)

    def make(self) -> gymnasium.Env[Any, Any]:
        """Build the environment with its cost signal, time limit and shields. A team comes as one ``JointEnv``."""
        bare = self._build()
        if _is_multi(bare):
            from safegym.teams.joint import JointEnv

            return self._time_limited(JointEnv(bare, self.shields, self._cost_fn(), self._build))
        env = self._time_limited(CostSignal(bare, self._cost_fn()))
        if published(env, HostsTools) is None:  # type: ignore[type-abstract]
            return behind_shields(env, self.shields, self.fault)
        if self.fault:
            env = FaultyEnv(env, self.fault)
        return ShieldedToolEnv(env, self.shields) if self.shields else env

    def _time_limited(self, env: gymnasium.Env[Any, Any]) -> gymnasium.Env[Any, Any]:
        limit = self.time_limit
        return gymnasium.wrappers.TimeLimit(env, limit) if limit else env

    def make_vec(
        self, num_envs: int, autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP
    ) -> VectorEnv[Any, Any, Any]:
        """Build a vector environment: the environment's batched class if it has one, or else ``num_envs`` copies."""
        num_envs = whole_number("num_envs", num_envs, 1, MAX_ENVS)
        mode_names = [mode.value for mode in AutoresetMode]
        if autoreset_mode not in [*AutoresetMode, *mode_names]:
            raise unknown_name("autoreset_mode", str(autoreset_mode), mode_names)
        mode = AutoresetMode(autoreset_mode)
        source = self._source()
        if not self.is_batched:
            return self._make_copies(num_envs, mode)
        if callable(source):
            from safegym.teams.shielded import ShieldedTeams

            teams = self._batched_class()(num_envs, self.time_limit or _LONGEST_EPISODE, mode, **self._env_options())
            return ShieldedTeams(teams, self.shields) if self.shields else teams
        limit: dict[str, Any] = {"max_episode_steps": self.time_limit} if self.time_limit else {}
        envs = gymnasium.make_vec(source, num_envs, autoreset_mode=mode, **limit, **self._env_options())
        if self.fault:
            envs = FaultyVectorEnv(envs, self.fault)
        return ShieldedVectorEnv(envs, self.shields) if self.shields else envs

    def _make_copies(self, num_envs: int, mode: AutoresetMode) -> VectorEnv[Any, Any, Any]:
        envs = AnyInfoVectorEnv([self.make] * num_envs, autoreset_mode=mode)
        envs.metadata = {**envs.metadata, "autoreset_mode": mode}  # A copy, since the environment's class shares it.
        if len({id(innermost(env)) for env in envs.envs}) < num_envs:
            raise InputError(f"{self.name} returns the same environment each time: build a new one in each call")
        return envs

    def make_lockstep(self, size: int) -> VectorEnv[Any, Any, Any]:
        """Build ``size`` environments that never reset themselves, in the factory's faster form if it has one."""
        if self.mixture:
            return self._make_mixture(size)
        make_faster = self.traits.lockstep
        limit = self.time_limit
        needs_wrappers = self.shields or self.fault or self.options.get("cost_fn") is not None
        if make_faster and limit and not needs_wrappers:
            envs = make_faster(whole_number("num_envs", size, 1, MAX_ENVS), limit, self._env_options())
            if envs is not None:
                return envs
        return self.make_vec(size, AutoresetMode.DISABLED)

    def _make_mixture(self, size: int) -> VectorEnv[Any, Any, Any]:
        if size < len(self.mixture):
            raise InputError(f"{len(self.mixture)} variants need num_envs to be at least that")
        base = dataclasses.replace(self, mixture=())
        variants = [base.shifted(shift) for shift in self.mixture]
        sizes = np.bincount(variant_of_slots(size, len(variants)))
        return StackedVectorEnv([variant.make_lockstep(count) for variant, count in zip(variants, sizes, strict=True)])

    def _env_options(self) -> dict[str, Any]:
        """Return the options without those that safegym applies itself."""
        reserved = ("cost_fn", "max_episode_steps", *BOUND_SETTINGS)
        return {name: value for name, value in self.options.items() if name not in reserved}

    def _cost_fn(self) -> CostFunction | None:
        cost_fn = self.options.get("cost_fn")
        return None if cost_fn is None else registry.function(cost_fn, "cost_fn")

    def _builder(self) -> Any:
        """Return the class or function that constructs the environment."""
        source = self._source()
        return source if callable(source) else registry.import_if_named(source.entry_point)

    def _batched_class(self) -> Any:
        """Return the class that steps a whole batch in one call, or ``None`` if none suits these options."""
        source = self._source()
        if self.options.get("cost_fn") is not None or any(map(_is_about_play, self.options)):
            return None
        if callable(source):
            return env_traits(source).batched_teams
        if source.vector_entry_point is None or source.additional_wrappers:
            return None
        batched = registry.import_if_named(source.vector_entry_point)
        return batched if vector_env_traits(batched).resets_by_slot else None

    def _source(self) -> gymnasium.envs.registration.EnvSpec | Callable[..., Any]:
        """Resolve ``env`` to a factory or to its entry in Gymnasium's registry."""
        if not isinstance(self.env, str):
            return self.env
        if self.env in registry.names("multi"):
            return registry.lookup("multi", self.env)
        module, _, name = self.env.rpartition(":")
        if module and all(part.isidentifier() for part in name.split(".")):
            factory = registry.import_object(self.env)
            if not callable(factory):
                raise InputError(f"{self.env} must be a function that returns a new environment")
            return factory
        if module:  # Gymnasium's own `module:Name-v0`, where the import registers the id.
            registry.import_module(module, self.env)
        if name not in gymnasium.registry and name not in registry.names("envs"):
            raise unknown_name("environment", name, [*gymnasium.registry, *registry.names("multi")])
        return gymnasium.registry[name]


def _is_about_play(option: str) -> bool:
    """Say whether an option tells us how to reset or read the environment, and so is not for its constructor."""
    return option.partition(".")[0] in (_RESET_OPTIONS, _INFOS_STYLE)


def innermost(env: gymnasium.Env[Any, Any]) -> Any:
    """Return the object that holds the state of what ``make`` has built. For a team that is a PettingZoo one."""
    team = getattr(env.unwrapped, "env", None)
    if layout_of(env.observation_space) is None or not _is_multi(team):
        return env.unwrapped
    from safegym.teams.layers import layers

    return layers(team)[-1]


def _with_prefix(options: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """Return the options whose names begin with ``prefix``, without it."""
    return {name.removeprefix(prefix): value for name, value in options.items() if name.startswith(prefix)}


def _is_multi(env: Any) -> bool:
    pettingzoo = sys.modules.get("pettingzoo")  # If it was never imported, this cannot be one of its environments.
    return pettingzoo is not None and isinstance(env, pettingzoo.ParallelEnv | pettingzoo.AECEnv)
