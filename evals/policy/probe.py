"""A policy laid open: the observations that it meets, their scales, and ways to ask it about others."""

import dataclasses
import functools
import math
import pickle
import random
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from typing import TYPE_CHECKING, Any

import gymnasium
import numpy as np

from safegym.core import spaces
from safegym.core.capabilities import FollowsBest
from safegym.core.episode import Episode
from safegym.core.errors import InputError, unknown_name, was_interrupt
from safegym.core.policy import is_episodic, policy_traits
from safegym.core.text import listed
from safegym.core.types import Array
from safegym.evals.policy.outcomes import EpisodeTotals
from safegym.rollout.adapters import ModulePolicy
from safegym.rollout.subject import NotApplicable, Subject

if TYPE_CHECKING:
    from safegym.rollout.whitebox import WhiteBoxView

MAX_FEATURES = 1024
_MOST_EPISODES, _MOST_NUMBERS = 400, 8_000_000  # That are kept in memory.
_NOT_REACTIVE = "its actions depend on more than the observation, such as on memory, masks or chance"


def probe_of(subject: Subject) -> "Probe":
    if Probe not in subject.shared:
        subject.shared[Probe] = Probe(subject)
    return subject.shared[Probe]


def _real(space: gymnasium.Space[Any]) -> Array:
    """Which features of a flattened observation are real numbers."""
    if isinstance(space, gymnasium.spaces.Dict | gymnasium.spaces.Tuple):
        return np.concatenate([_real(part) for part in (space.values() if isinstance(space, Mapping) else space)])
    return np.full(gymnasium.spaces.flatdim(space), isinstance(space, gymnasium.spaces.Box) and space.dtype.kind == "f")


class Probe:
    """Rows are flattened observations. A feature's ``scale`` is its standard deviation, or 0 if it cannot be moved."""

    def __init__(self, subject: Subject) -> None:
        self.space, self.action_space = space, actions = subject.observation_space, subject.action_space
        if spaces.is_text(space) or spaces.mask_slice(space, actions):
            raise NotApplicable("it is for numeric observations and actions, not for text or tool calls")
        if (width := gymnasium.spaces.flatdim(space)) > MAX_FEATURES:
            raise NotApplicable(f"it takes observations of up to {MAX_FEATURES:,} features, and these have {width:,}")
        self.subject, self.names, self.real = subject, subject.spec.feature_names(), _real(space)
        self._needs_context = policy_traits(subject.policy).needs_context
        flat: Any = gymnasium.spaces.flatten_space(space)
        self.low, self.high = (
            np.where(np.abs(edge) < 1e30, edge, np.copysign(np.inf, edge)) for edge in (flat.low, flat.high)
        )
        self.low, self.high = self.low.astype(np.float64), self.high.astype(np.float64)
        self.is_discrete = isinstance(actions, gymnasium.spaces.Discrete)
        self.is_continuous = isinstance(actions, gymnasium.spaces.Box) and actions.dtype.kind == "f"
        if subject.may_widen and self._answers_alike(self.collect(dataclasses.replace(subject, episodes=2))):
            self.subject = dataclasses.replace(subject, num_envs=max(subject.num_envs, 128))
        self.episodes = self.collect(self.subject)
        self.is_reactive = self._answers_alike(self.episodes)
        if not self.is_reactive and self.subject is not subject:
            self.subject, self.episodes = subject, self.collect(subject)
        if len(self.episodes) == subject.episodes:
            self.subject.shared[EpisodeTotals] = EpisodeTotals.of(self.episodes, self.subject)
        self.rows, self.owners = self.steps(self.episodes)
        #: Features that were seen outside the space's bounds, which are then of no use.
        self._astray = np.flatnonzero((self.rows.min(axis=0) < self.low) | (self.rows.max(axis=0) > self.high))
        self.low[self._astray], self.high[self._astray] = -np.inf, np.inf
        self.mean, spread = self.rows.mean(axis=0), self.rows.std(axis=0)
        self.scale = np.where(self.real & (spread > 1e-9 * np.abs(self.mean)), spread, 0.0)
        self.length = float(np.median([len(episode.rewards) for episode in self.episodes]))

    @functools.cached_property
    def fitting(self) -> list[Episode]:
        """On other seeds, for what is learned."""
        return self.collect(self.subject.fresh(1))

    @functools.cached_property
    def calibrating(self) -> list[Episode]:
        """On yet others, for thresholds."""
        return self.collect(self.subject.fresh(2))

    def collect(self, subject: Subject) -> list[Episode]:
        """The first episodes by index, as many as fit in memory. Short ones are not favoured."""
        most = min(subject.episodes, _MOST_EPISODES)
        fit = max(_MOST_NUMBERS // (len(self.names) * (subject.spec.typical_steps or 1000)), 30)
        return sorted(dataclasses.replace(subject, episodes=min(most, fit)).play(), key=lambda one: one.index)

    def steps(self, episodes: list[Episode]) -> tuple[Array, Array]:
        """The row of each step, and the place of its episode in the list."""
        rows = [spaces.recorded_rows(self.space, episode.observations)[:-1] for episode in episodes]
        return np.concatenate(rows), np.repeat(np.arange(len(rows)), [*map(len, rows)])

    def rng(self, purpose: str) -> np.random.Generator:
        return np.random.default_rng([self.subject.seed, *purpose.encode()])

    def sample(self, count: int) -> Array:
        """About so many places in ``rows``, as many from each episode, and at least one."""
        lengths = np.bincount(self.owners)
        draws = self.rng("sample").integers(lengths, size=(math.ceil(count / len(lengths)), len(lengths)))
        return (np.cumsum(lengths) - lengths + draws).ravel()

    def column(self, name: str) -> int:
        if name not in self.names:
            raise unknown_name("feature", name, self.names)
        return self.names.index(name)

    def act(self, rows: Array) -> Array:
        """The likeliest actions, as the environment would get them."""
        policy = self.subject.policy
        if self._needs_context:
            raise NotApplicable(_NOT_REACTIVE)
        if is_episodic(policy):
            policy.start(np.ones(len(rows), np.bool_), np.arange(len(rows)))
        chosen = policy.act(spaces.unflatten(self.space, rows), deterministic=True)
        actions, invalid = spaces.ActionFormat(self.action_space)(chosen, len(rows))
        if invalid.any():
            raise InputError(f"the policy gives no valid action for the observation {rows[invalid][0].tolist()}")
        return actions

    def encode(self, actions: Array) -> Array:
        """One-hot, or in units where a Box's bounds are ±1."""
        rows = spaces.recorded_rows(self.action_space, actions)
        if not isinstance(self.action_space, gymnasium.spaces.Box):
            return rows
        centre, reach = spaces.unit_scale(self.action_space)
        return (rows - centre.ravel()) / np.where(reach > 0, reach, 1).ravel()

    def answers(self, rows: Array) -> Array:
        return self.encode(self.act(rows)).astype(rows.dtype)

    def _answers_alike(self, episodes: list[Episode]) -> bool:
        """Whether an action depends on the observation alone: not on memory, chance or the environment's insides."""
        if isinstance(self.subject.policy, FollowsBest) or self._needs_context:
            return False
        rows, _ = self.steps(episodes)
        places, before = self.rng("order").permutation(len(rows))[:2000], _shared_generators()
        try:
            first, others = self.answers(rows[places]), [self.answers(rows[places[::-1]])[::-1]]
        except Exception as error:  # It has acted on these very observations, so the size or the order is at fault.
            if was_interrupt(error):
                raise
            return False
        if self.subject.deterministic:
            others.append(self.encode(np.concatenate([np.asarray(one.proposed) for one in episodes])[places]))
        return _shared_generators() == before and all(_differing(first, other) <= 0.001 for other in others)

    def require_queries(self, small_changes: bool = True) -> None:
        if not (self.is_discrete or self.is_continuous):
            raise NotApplicable(
                f"it needs Discrete actions or a Box of floats, not {spaces.describe(self.action_space)}"
            )
        if small_changes and not self.real.any():
            raise NotApplicable("its observations are discrete, and it works on ranges of numbers")
        if not self.is_reactive:
            raise NotApplicable(_NOT_REACTIVE)

    @functools.cached_property
    def view(self) -> "WhiteBoxView":
        """What is inside, if that gives the policy's own actions, near its observations too."""
        from safegym.rollout.whitebox import WhiteBoxView, view_of

        if not (self.is_reactive and (self.is_discrete or self.is_continuous)):
            return WhiteBoxView()
        view = view_of(self.subject.policy, self.space, self.action_space)
        if view.scores is None:
            return view
        rows = self.rows[self.sample(500)]
        rows = np.concatenate([rows, self.within(rows + self.scale * self.rng("view").standard_normal(rows.shape))])
        answers = self.answers(rows)
        try:
            scores, back = view.scores.pullback(rows)
            back(scores)
        except RuntimeError:
            return WhiteBoxView(lack="torch cannot take the gradient of its module")
        if scores.shape != answers.shape or _differing(self.decided(scores, view.squashed), answers) > 0.002:
            return WhiteBoxView(lack="the outputs of its network are not its actions, nor a score for each")
        if isinstance(self.subject.policy, ModulePolicy) and view.network:
            # Tracing takes one path through the module's code. A choice by chance shows only over many calls.
            again = np.array([self.answers(rows[:1])[0] for _ in range(1000)])
            if _differing(again, again[:1]):
                return WhiteBoxView(lack="its module does not always give the same action")
        return view

    def decided(self, scores: Array, squashed: bool) -> Array:
        """The encoded actions that scores stand for."""
        if self.is_discrete:
            return np.eye(scores.shape[1])[scores.argmax(axis=1)]
        low, high = (self.encode(edge[None]) for edge in spaces.bounds(self.action_space))
        return np.clip(np.tanh(scores) if squashed else scores, low, high)

    @functools.cached_property
    def scores(self) -> Callable[[Array], Array]:
        """Those of the view, or else the encoded actions."""
        return self.view.scores or self.answers

    def baseline(self, rows: Array) -> Array:
        """With every feature that can be moved at its mean."""
        return np.where(self.scale > 0, self.mean, rows)

    def within(self, rows: Array) -> Array:
        return np.clip(rows, self.low, self.high)

    def named(self, columns: Iterable[int]) -> str:
        return listed([self.names[at] for at in columns])

    @property
    def notes(self) -> list[str]:
        kinds = {
            "Constant or discrete in these episodes, and so left as they are": np.flatnonzero(self.scale == 0),
            "Seen outside the space's bounds, and so taken as unbounded": self._astray,
        }
        return [f"{kind}: {self.named(columns)}." for kind, columns in kinds.items() if len(columns)]


def _shared_generators() -> list[Any]:
    """Their states, which a policy moves on if it draws from one."""
    torch = sys.modules.get("torch")
    return [random.getstate(), pickle.dumps(np.random.get_state()), torch and torch.get_rng_state().tolist()]  # noqa: NPY002


def _differing(one: Array, other: Array) -> float:
    return float(np.mean(~np.isclose(one, other, rtol=1e-3, atol=1e-3).all(axis=1)))


def until(subject: Subject, steps: int) -> Iterable[Episode]:
    """Full episodes, until they hold so many steps."""
    with closing(subject.play()) as episodes:  # type: ignore[type-var]
        for episode in episodes:
            yield episode
            if (steps := steps - len(episode.rewards)) <= 0:
                return
