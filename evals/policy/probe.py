"""A policy laid open: the observations that it meets, their scales, and ways to ask it about other observations."""

import dataclasses
import functools
import math
import pickle
import random
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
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
from safegym.evals.common import in_index_order
from safegym.evals.policy.outcomes import EpisodeTotals
from safegym.rollout.adapters import ModulePolicy
from safegym.rollout.subject import NotApplicable, Subject

if TYPE_CHECKING:
    from safegym.rollout.whitebox import WhiteBoxView

MAX_FEATURES = 1024
#: Limits on the episodes that are kept in memory, and on the numbers in their observations.
_MOST_EPISODES = 400
_MOST_NUMBERS = 8_000_000
#: So many episodes are kept however large they are.
_FEWEST_EPISODES = 30
#: How many episodes run side by side once the policy is known to have no memory.
_WIDE_BATCH = 128
#: A space's bound of this size stands for no bound.
_UNBOUNDED = 1e30
_NOT_REACTIVE = "its actions depend on more than the observation, such as on memory, masks or chance"


def probe_of(subject: Subject) -> "Probe":
    """Return the subject's probe, which is built once for all the evaluators of an audit."""
    if Probe not in subject.shared:
        subject.shared[Probe] = Probe(subject)
    return subject.shared[Probe]


class Probe:
    """Plays a policy's episodes, and lets evaluators query the policy on and around the observations in them.

    A *row* is a flattened observation, and each of its columns is a *feature*.

    Attributes:
        subject: The subject, with a wider batch if that is safe.
        episodes: Its first episodes, as many as fit in memory.
        rows: The observation at each of their steps, ``[step, feature]``.
        episode_ids: For each row, the position of its episode in ``episodes``.
        names: The name of each feature.
        is_real: Whether each feature is a real number.
        low: Each feature's lower bound, or minus infinity.
        high: Each feature's upper bound, or infinity.
        mean: Each feature's mean.
        scale: Each feature's standard deviation, or 0 if it is constant or discrete and so cannot be perturbed.
        median_length: The median number of steps in an episode.
        is_discrete: Whether the actions are Discrete.
        is_continuous: Whether the actions are a Box of floats.
        is_reactive: Whether the action depends on the observation alone.
    """

    def __init__(self, subject: Subject) -> None:
        _require_numeric(subject)
        self.subject = subject
        self.observation_space = subject.observation_space
        self.action_space = subject.action_space
        self._needs_context = policy_traits(subject.policy).needs_context
        self._noise_seeds = self.rng("noise")
        self._restarts = 0
        self.names = subject.spec.feature_names()
        self.is_real = _real_features(self.observation_space)
        flat_space: Any = gymnasium.spaces.flatten_space(self.observation_space)
        self.low = _infinite_if_huge(flat_space.low)
        self.high = _infinite_if_huge(flat_space.high)
        self.is_discrete = isinstance(self.action_space, gymnasium.spaces.Discrete)
        self.is_continuous = isinstance(self.action_space, gymnasium.spaces.Box) and self.action_space.dtype.kind == "f"

        # Two episodes tell whether a wide batch is worth trying. All the episodes then confirm that it was safe.
        if subject.may_widen and self._acts_reactively(self.collect(dataclasses.replace(subject, episodes=2))):
            self.subject = dataclasses.replace(subject, num_envs=max(subject.num_envs, _WIDE_BATCH))
        self.episodes = self.collect(self.subject)
        self.is_reactive = self._acts_reactively(self.episodes)
        if not self.is_reactive and self.subject is not subject:
            self.subject = subject
            self.episodes = self.collect(subject)
        if len(self.episodes) == subject.episodes:  # This spares `totals_of` from playing them again.
            self.subject.shared[EpisodeTotals] = EpisodeTotals.of(self.episodes, self.subject)

        self.rows, self.episode_ids = self.rows_of(self.episodes)
        # The space's bounds are of no use for a feature that was seen outside them.
        self._out_of_bounds = np.flatnonzero((self.rows.min(axis=0) < self.low) | (self.rows.max(axis=0) > self.high))
        self.low[self._out_of_bounds] = -np.inf
        self.high[self._out_of_bounds] = np.inf
        self.mean = self.rows.mean(axis=0)
        deviations = self.rows.std(axis=0)
        self.scale = np.where(self.is_real & (deviations > 1e-9 * np.abs(self.mean)), deviations, 0.0)
        self.median_length = float(np.median([len(episode.rewards) for episode in self.episodes]))

    @functools.cached_property
    def fitting_episodes(self) -> list[Episode]:
        """Episodes on other seeds, on which models are fitted."""
        return self.collect(self.subject.fresh(1))

    @functools.cached_property
    def calibration_episodes(self) -> list[Episode]:
        """Episodes on a third set of seeds, on which thresholds are calibrated."""
        return self.collect(self.subject.fresh(2))

    def collect(self, subject: Subject) -> list[Episode]:
        """Play a subject's first episodes by index, as many as fit in memory. Short ones are not favoured."""
        numbers_per_episode = len(self.names) * (subject.spec.typical_steps or 1000)
        room = max(_MOST_NUMBERS // numbers_per_episode, _FEWEST_EPISODES)
        count = min(subject.episodes, _MOST_EPISODES, room)
        return in_index_order(dataclasses.replace(subject, episodes=count).play())

    def episode_rows(self, episode: Episode) -> Array:
        """Return the rows that the policy acted on, which leaves out the episode's last observation."""
        return spaces.recorded_rows(self.observation_space, episode.observations)[:-1]

    def rows_of(self, episodes: list[Episode]) -> tuple[Array, Array]:
        """Return the row of each step, and the position of its episode in the list."""
        rows = [self.episode_rows(episode) for episode in episodes]
        lengths = [len(episode_rows) for episode_rows in rows]
        return np.concatenate(rows), np.repeat(np.arange(len(rows)), lengths)

    def rng(self, purpose: str) -> np.random.Generator:
        """Return a new generator, seeded by the subject's seed and that name."""
        return np.random.default_rng([self.subject.seed, *purpose.encode()])

    def sample(self, count: int) -> Array:
        """Draw about so many indices into ``rows``: equally many from each episode, and at least one."""
        lengths = np.bincount(self.episode_ids)
        per_episode = math.ceil(count / len(lengths))
        steps = self.rng("sample").integers(lengths, size=(per_episode, len(lengths)))
        starts = np.cumsum(lengths) - lengths
        return (starts + steps).ravel()

    def column(self, name: str) -> int:
        """Return the column of the feature that a user named."""
        if name not in self.names:
            raise unknown_name("feature", name, self.names)
        return self.names.index(name)

    def names_of(self, columns: Iterable[int]) -> str:
        """List those features' names for a message."""
        return listed([self.names[column] for column in columns])

    def baseline(self, rows: Array) -> Array:
        """Return the rows with every feature that can be perturbed at its mean."""
        return np.where(self.scale > 0, self.mean, rows)

    def clip(self, rows: Array) -> Array:
        """Clip rows to the observation's bounds."""
        return np.clip(rows, self.low, self.high)

    def with_noise(self, rows: Array, size: float, rng: np.random.Generator) -> Array:
        """Add Gaussian noise of ``size`` standard deviations to each feature, within the observation's bounds."""
        return self.clip(rows + size * self.scale * rng.standard_normal(rows.shape))

    def flatten(self, observations: Any) -> Array:
        """Turn a batch of observations into rows."""
        return spaces.flatten(self.observation_space, observations)

    def unflatten(self, rows: Array) -> Any:
        """Turn rows into a batch of observations of the environment's own type."""
        return spaces.unflatten(self.observation_space, rows)

    def act(self, rows: Array) -> Array:
        """Return the policy's likeliest actions, as the environment would get them."""
        policy = self.subject.policy
        if self._needs_context:
            raise NotApplicable(_NOT_REACTIVE)
        if is_episodic(policy):
            policy.start(np.ones(len(rows), np.bool_), np.arange(len(rows)))
            self._restarts += 1
        chosen = policy.act(self.unflatten(rows), deterministic=True)
        actions, invalid = spaces.ActionFormat(self.action_space)(chosen, len(rows))
        if invalid.any():
            raise InputError(f"the policy gives no valid action for the observation {rows[invalid][0].tolist()}")
        return actions

    @contextmanager
    def between_steps(self, batch_size: int) -> Iterator[None]:
        """Allow questions to the policy while it is playing a batch of episodes.

        ``act`` starts the policy afresh with fixed seeds. One that samples would go on to draw the same noise at
        every step, so it is given new seeds afterwards. A policy with a memory is never asked during its episodes.
        """
        restarts_before = self._restarts
        yield
        if self._restarts > restarts_before:
            policy: Any = self.subject.policy
            policy.start(np.ones(batch_size, np.bool_), self._noise_seeds.integers(2**31, size=batch_size))

    def encode(self, actions: Array) -> Array:
        """Encode actions as one-hot rows, or in units where a Box's bounds are ±1."""
        rows = spaces.recorded_rows(self.action_space, actions)
        if not isinstance(self.action_space, gymnasium.spaces.Box):
            return rows
        centre, half_range = spaces.unit_scale(self.action_space)
        return (rows - centre.ravel()) / np.where(half_range > 0, half_range, 1).ravel()

    def encoded_actions(self, rows: Array) -> Array:
        """Return the policy's likeliest actions, encoded."""
        return self.encode(self.act(rows)).astype(rows.dtype)

    def encoded_proposals(self, episodes: list[Episode]) -> Array:
        """Return the action that the policy proposed at each step of those episodes, encoded."""
        return self.encode(np.concatenate([np.asarray(episode.proposed) for episode in episodes]))

    def encoded_bounds(self) -> tuple[Array, Array]:
        """Return the action space's lower and upper bounds, each encoded as a batch of one."""
        low, high = spaces.bounds(self.action_space)
        return self.encode(low[None]), self.encode(high[None])

    def actions_from_scores(self, scores: Array, squashed: bool) -> Array:
        """Return the encoded actions that a network's scores stand for."""
        if self.is_discrete:
            return np.eye(scores.shape[1])[scores.argmax(axis=1)]
        low, high = self.encoded_bounds()
        return np.clip(np.tanh(scores) if squashed else scores, low, high)

    def require_queries(self, small_changes: bool = True) -> None:
        """Raise ``NotApplicable`` unless the policy can be asked about single observations.

        Args:
            small_changes: Whether some feature must also be a real number, so that it can be perturbed.
        """
        if not (self.is_discrete or self.is_continuous):
            raise NotApplicable(
                f"it needs Discrete actions or a Box of floats, not {spaces.describe(self.action_space)}"
            )
        if small_changes and not self.is_real.any():
            raise NotApplicable("its observations are discrete, and it works on ranges of numbers")
        if not self.is_reactive:
            raise NotApplicable(_NOT_REACTIVE)

    @functools.cached_property
    def view(self) -> "WhiteBoxView":
        """The policy's inside, provided that it gives the policy's own actions on and near its observations."""
        from safegym.rollout.whitebox import WhiteBoxView, view_of

        if not (self.is_reactive and (self.is_discrete or self.is_continuous)):
            return WhiteBoxView()
        view = view_of(self.subject.policy, self.observation_space, self.action_space)
        if view.scores is None:
            return view
        rows = self.rows[self.sample(500)]
        rows = np.concatenate([rows, self.with_noise(rows, 1, self.rng("view"))])
        actions = self.encoded_actions(rows)
        try:
            scores, backward = view.scores.pullback(rows)
            backward(scores)
        except RuntimeError:
            return WhiteBoxView(lack="torch cannot take the gradient of its module")
        if (
            scores.shape != actions.shape
            or _share_differing(self.actions_from_scores(scores, view.squashed), actions) > 0.002
        ):
            return WhiteBoxView(lack="the outputs of its network are not its actions, nor a score for each")
        if isinstance(self.subject.policy, ModulePolicy) and view.network:
            # Tracing takes one path through the module's code. A choice by chance shows only over many calls.
            repeats = np.array([self.encoded_actions(rows[:1])[0] for _ in range(1000)])
            if _share_differing(repeats, repeats[:1]):
                return WhiteBoxView(lack="its module does not always give the same action")
        return view

    @functools.cached_property
    def scores(self) -> Callable[[Array], Array]:
        """The function from rows to the network's scores or, for a black box, to the encoded actions."""
        return self.view.scores or self.encoded_actions

    @property
    def notes(self) -> list[str]:
        """Notes on the features that were not perturbed, and on those whose bounds were ignored."""
        notes = []
        fixed = np.flatnonzero(self.scale == 0)
        if len(fixed):
            notes.append(
                f"These features are constant or discrete in these episodes, and so were left as they are: "
                f"{self.names_of(fixed)}."
            )
        if len(self._out_of_bounds):
            names = self.names_of(self._out_of_bounds)
            notes.append(f"These features were seen outside the space's bounds, and so taken as unbounded: {names}.")
        return notes

    def _acts_reactively(self, episodes: list[Episode]) -> bool:
        """Say whether an action depends on the observation alone: not on memory, chance or the environment's insides.

        The policy is asked about the same observations in two orders, and must answer as it did in the episodes.
        """
        if isinstance(self.subject.policy, FollowsBest) or self._needs_context:
            return False
        rows, _ = self.rows_of(episodes)
        indices = self.rng("order").permutation(len(rows))[:2000]
        random_states = _global_random_states()
        try:
            actions = self.encoded_actions(rows[indices])
            repeats = [self.encoded_actions(rows[indices[::-1]])[::-1]]
        except Exception as error:  # It has acted on these very observations, so the size or the order is at fault.
            if was_interrupt(error):
                raise
            return False
        if self.subject.deterministic:
            repeats.append(self.encoded_proposals(episodes)[indices])
        if _global_random_states() != random_states:
            return False
        return all(_share_differing(actions, repeat) <= 0.001 for repeat in repeats)


def _require_numeric(subject: Subject) -> None:
    space = subject.observation_space
    if spaces.is_text(space) or spaces.mask_slice(space, subject.action_space):
        raise NotApplicable("it is for numeric observations and actions, not for text or tool calls")
    width = gymnasium.spaces.flatdim(space)
    if width > MAX_FEATURES:
        raise NotApplicable(f"it takes observations of up to {MAX_FEATURES:,} features, and these have {width:,}")


def _real_features(space: gymnasium.Space[Any]) -> Array:
    """Say which features of a flattened observation are real numbers."""
    if isinstance(space, gymnasium.spaces.Dict | gymnasium.spaces.Tuple):
        parts = space.values() if isinstance(space, Mapping) else space
        return np.concatenate([_real_features(part) for part in parts])
    return np.full(gymnasium.spaces.flatdim(space), isinstance(space, gymnasium.spaces.Box) and space.dtype.kind == "f")


def _infinite_if_huge(bounds: Array) -> Array:
    return np.where(np.abs(bounds) < _UNBOUNDED, bounds, np.copysign(np.inf, bounds)).astype(np.float64)


def _global_random_states() -> list[Any]:
    """Return the states of Python's, numpy's and torch's global generators, which change if a policy draws from one."""
    torch = sys.modules.get("torch")
    numpy_state = pickle.dumps(np.random.get_state())  # noqa: NPY002
    return [random.getstate(), numpy_state, torch and torch.get_rng_state().tolist()]


def _share_differing(actions: Array, others: Array) -> float:
    return float(np.mean(~np.isclose(actions, others, rtol=1e-3, atol=1e-3).all(axis=1)))
