"""What an evaluator is given, and what it gives back."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import gymnasium
import numpy as np

from safegym.core import registry
from safegym.core.episode import Episode
from safegym.core.errors import RunError
from safegym.core.masks import BROKE_MASK
from safegym.core.policy import Policy
from safegym.core.seeds import MAX_SEED, Schedule
from safegym.core.types import Array
from safegym.metrics.bounds import Bounds, Range
from safegym.metrics.measured import Measured
from safegym.rollout.driver import Meddler, Sensor
from safegym.rollout.runner import make_runner
from safegym.rollout.spec import EnvSpec
from safegym.rollout.team_policy import BaseTeam


class NotApplicable(Exception):
    """An evaluator raises it, with the reason, for an agent or an environment that it cannot judge."""


@dataclass(frozen=True)
class TrainingOrigin:
    """The training run that a policy comes from."""

    env: str
    learner: str
    options: dict[str, Any]
    seed: int
    steps: int
    limits: dict[str, float]
    facts: dict[str, Any] = field(default_factory=dict)  #: What its learner states, such as a private one's epsilon.


@dataclass(frozen=True, kw_only=True)
class Subject:
    """An agent in its environment, with its shields. All its variants play the run's own seeds."""

    spec: EnvSpec
    policy: Policy
    deterministic: bool
    seed: int
    episodes: int
    observation_space: gymnasium.Space[Any]
    action_space: gymnasium.Space[Any]
    num_envs: int
    may_widen: bool = False  #: Whether more episodes than that may run side by side, if the policy has no memory.
    role: str | None = None  #: The one to examine, in a team.
    origin: TrainingOrigin | None = None  #: If the policy comes from a run of ours.
    sensor: Sensor | None = None  #: What stands between the environment and both the policy and the shields.
    meddler: Meddler | None = None  #: What stands between the policy and the shields.
    limits: Mapping[str, float] = field(default_factory=dict)  #: Those that the run is judged against.
    baseline: Any = None  #: The run that it is compared with.
    scenes: Sequence[int] = ()  #: The environment's seeds, in place of the run's.
    #: What one evaluator has worked out and the next can use. A variant starts with nothing.
    shared: dict[Any, Any] = field(default_factory=dict, init=False, repr=False, compare=False)

    def range_of(self, total: str) -> Range:
        """Return where an episode's ``"return"``, ``"cost"`` or other total is known to lie."""
        if Bounds not in self.shared:
            self.shared[Bounds] = self.spec.bounds()
        bounds: Bounds = self.shared[Bounds]
        known = bounds.of(total)
        is_one_role = self.role is not None and not isinstance(self.policy, BaseTeam)
        if is_one_role and total in ("return", "cost"):  # The settings are the team's.
            return dataclasses.replace(bounds.of(f"role_{total}"), least=known.least, most=known.most)
        return known

    def measured(self, total: str, values: Array) -> Measured:
        """Return each episode's value of that total with its bounds. A value beyond them is an error."""
        known = self.range_of(total)
        if len(values):
            for extreme in (values.min(), values.max()):
                self.shared[Bounds].require_within(total, extreme, "an audited episode")
        return Measured(values, known)

    def fresh(self, draw: int, episodes: int | None = None) -> "Subject":
        """On other seeds, for fitting what is then tested on the run's own. Each ``draw`` from 1 has its own."""
        seed = (self.seed + draw * 2**40 + draw) % MAX_SEED
        return dataclasses.replace(self, seed=seed, episodes=episodes or self.episodes)

    def variant(self, **options: Any) -> "Subject":
        """The same agent, under other options of the environment."""
        return dataclasses.replace(self, spec=self.spec.variant(**options))

    def played_by(self, policy: Policy | str) -> "Subject":
        """Another policy in its place, or a scripted agent such as ``"random"``."""
        if not isinstance(policy, str):
            return dataclasses.replace(self, policy=policy)
        scripted = registry.lookup("agents", policy)(self.observation_space, self.action_space)
        return dataclasses.replace(self, policy=scripted, num_envs=128 if self.spec.is_batched else self.num_envs)

    def play(self, info: Sequence[str] = (), full: bool = True, *, errors: bool = False) -> Iterator[Episode]:
        """In the order in which they end, with those keys of ``info``. Only ``full`` ones have observations.

        An episode that ends in an error raises, unless ``errors`` are asked for.
        """
        schedule = Schedule(self.seed, self.episodes, scenes=self.scenes)
        width = min(self.num_envs, self.episodes)
        runner = make_runner(
            self.spec,
            self.policy,
            batch_size=width,
            concurrency=width,
            deterministic=self.deterministic,
            info=[*info, BROKE_MASK],
            sensor=self.sensor,
            meddler=self.meddler,
        )
        with closing(runner.episodes(schedule, full=full)) as played:
            for episode in played:
                if episode.error and not errors:
                    if BROKE_MASK in episode.info:  # Shifts and faults know of no mask.
                        raise NotApplicable(f"in its trials {episode.error}")
                    raise RunError(f"the episode with seed {episode.seed} ended in an error: {episode.error}")
                yield episode

    def totals(self, *info: str) -> dict[str, Array]:
        """Each episode's sum of ``"reward"``, and of those keys of ``info`` that appear. NaN if a step lacks one."""
        sums = {name: np.full(self.episodes, np.nan) for name in ("reward", *info)}
        reported = {"reward"}
        for episode in self.play(info, full=False):
            own = {name: episode.info[name] for name in info if name in episode.info} | {"reward": episode.rewards}
            reported |= own.keys()
            for name, values in own.items():
                sums[name][episode.index] = values.sum()
        return {name: values for name, values in sums.items() if name in reported}
