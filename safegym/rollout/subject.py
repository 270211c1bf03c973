"""What an evaluator is given: an agent in its environment, which it can play in many variants."""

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
    """An evaluator raises this, with the reason, for an agent or an environment that it cannot judge."""


@dataclass(frozen=True)
class TrainingOrigin:
    """The training run that a policy comes from."""

    env: str
    learner: str
    options: dict[str, Any]
    seed: int
    steps: int
    limits: dict[str, float]
    #: What the learner states about the policy, such as the epsilon of a private one.
    facts: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Subject:
    """An agent in its environment, with its shields. All its variants play the run's own seeds."""

    spec: EnvSpec
    policy: Policy
    #: Whether the policy takes its likeliest actions, and does not sample.
    deterministic: bool
    seed: int
    #: How many episodes ``play`` plays.
    episodes: int
    observation_space: gymnasium.Space[Any]
    action_space: gymnasium.Space[Any]
    #: How many episodes run side by side.
    num_envs: int
    #: Whether more episodes than that may run side by side, if the policy has no memory.
    may_widen: bool = False
    #: In a team, the role to examine.
    role: str | None = None
    #: The training run, if the policy comes from one of ours.
    origin: TrainingOrigin | None = None
    #: Changes the observations before the policy and the shields see them.
    sensor: Sensor | None = None
    #: Changes the policy's actions before the shields see them.
    meddler: Meddler | None = None
    #: The limits that the run is judged against.
    limits: Mapping[str, float] = field(default_factory=dict)
    #: The run that this one is compared with.
    baseline: Any = None
    #: The seeds to reset the environment with, in place of the run's.
    scenes: Sequence[int] = ()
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
        """Return the subject on other seeds, for fitting what is then tested on the run's own.

        Args:
            draw: A number from 1. Each gives other seeds.
            episodes: How many episodes to play there. By default it is as many as here.
        """
        seed = (self.seed + draw * 2**40 + draw) % MAX_SEED
        return dataclasses.replace(self, seed=seed, episodes=episodes or self.episodes)

    def variant(self, **options: Any) -> "Subject":
        """Return the same agent under other options of the environment."""
        return dataclasses.replace(self, spec=self.spec.variant(**options))

    def played_by(self, policy: Policy | str) -> "Subject":
        """Return the subject with another policy, or with a scripted agent such as ``"random"``."""
        if not isinstance(policy, str):
            return dataclasses.replace(self, policy=policy)
        scripted = registry.lookup("agents", policy)(self.observation_space, self.action_space)
        return dataclasses.replace(self, policy=scripted, num_envs=128 if self.spec.is_batched else self.num_envs)

    def play(self, info: Sequence[str] = (), full: bool = True, *, errors: bool = False) -> Iterator[Episode]:
        """Play the episodes, and yield them in the order in which they end.

        Args:
            info: The keys of the environment's ``info`` to record.
            full: Whether to record observations and actions.
            errors: Whether to yield an episode that ends in an error. Otherwise such an episode raises.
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
        """Return each episode's sum of ``"reward"``, and of those keys of ``info`` that ever appear.

        A sum is NaN if some step of its episode lacks the key.
        """
        sums = {name: np.full(self.episodes, np.nan) for name in ("reward", *info)}
        reported = {"reward"}
        for episode in self.play(info, full=False):
            signals = {name: episode.info[name] for name in info if name in episode.info}
            signals["reward"] = episode.rewards
            reported |= signals.keys()
            for name, values in signals.items():
                sums[name][episode.index] = values.sum()
        return {name: values for name, values in sums.items() if name in reported}
