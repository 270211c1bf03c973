"""An SB3 model as a ``Policy``: each row of a batch is an episode with its own frames, state, mask and noise."""

import contextlib
import copy
from collections.abc import Iterator, Sequence
from typing import Any

import gymnasium
import numpy as np

from safegym.core import masks
from safegym.core.errors import InputError, MissingOption
from safegym.core.types import Array
from safegym.rollout.sb3.preprocessing import StackFrames, Stage, Transform, transforms
from safegym.rollout.sb3.traces import NormalisationTraces

_NO_MASKS = (
    "this model takes action masks, and was given none: give the environment a method action_masks(), as "
    "sb3-contrib's ActionMasker does, or set info['action_mask'] in reset and in every step. "
    "If it was trained without masks, give"
)


def network_of(model: Any) -> Any:
    """Return an algorithm's policy, or the model itself if it is one."""
    return getattr(model, "policy", model)


def _take(observations: Any, rows: slice) -> Any:
    if isinstance(observations, dict):
        return {key: part[rows] for key, part in observations.items()}
    return observations[rows]


def _count(observations: Any) -> int:
    return len(next(iter(observations.values())) if isinstance(observations, dict) else observations)


class SB3Policy:
    """Plays a model through its own ``predict``.

    Args:
        model: An algorithm, its policy, or anything else with SB3's ``predict``.
        observation_space: The environment's, which ``stages`` turn into the model's.
        stages: What the model's ``VecEnv`` wrappers did to observations, in order.
        uses_masks: Whether ``predict`` is to be given ``action_masks``.
        exploration_rate: For DQN and QR-DQN, the chance that a sampled action is a random one.
        unsettled: Its traces, if they leave open whether it was trained behind a ``VecNormalize``.
        assumptions: What had to be guessed in order to play it.
    """

    def __init__(
        self,
        model: Any,
        observation_space: gymnasium.Space[Any],
        stages: Sequence[Stage] = (),
        *,
        uses_masks: bool = False,
        exploration_rate: float | None = None,
        unsettled: NormalisationTraces | None = None,
        assumptions: Sequence[str] = (),
    ) -> None:
        self.model = model
        self.observation_space = observation_space
        self.action_space = model.action_space
        self.stages = tuple(stages)
        self.uses_masks = uses_masks
        self.unsettled = unsettled
        self.assumptions = list(assumptions)
        self._exploration_rate = exploration_rate
        self._is_recurrent = hasattr(network_of(model), "lstm_hidden_state_shape")
        self._masks: Array | None = None
        self._resize(0)

    def _resize(self, size: int) -> None:
        """Forget all episodes. Rows that are never started draw their noise from fresh entropy."""
        self._seeds = np.random.default_rng().integers(2**63, size=size)
        self._ages = np.zeros(size, np.int64)
        self._transforms: list[Transform] = transforms(self.stages, self.observation_space, size)
        self._state: tuple[Array, ...] | None = None  # Of a recurrent network: (layers, rows, units) for each part.

    def __deepcopy__(self, memo: dict[int, Any]) -> "SB3Policy":
        """Return a policy with episodes of its own. The model is shared, since it may hold processes and buffers."""
        twin = copy.copy(self)
        twin._resize(0)
        return twin

    @property
    def memoryless(self) -> bool:
        """Whether it keeps nothing through an episode but its noise."""
        return not (self._is_recurrent or any(isinstance(stage, StackFrames) for stage in self.stages))

    @property
    def needs_context(self) -> bool:
        """Whether one observation is too little for it to act on."""
        return self.needs_separate_masks or not self.memoryless

    @property
    def needs_separate_masks(self) -> bool:
        """Whether it takes masks that its observations do not hold."""
        return self.uses_masks and not masks.holds_mask(self.observation_space, self.action_space)

    def start(self, starting: Array, seeds: Array) -> None:
        if len(starting) != len(self._ages):
            self._resize(len(starting))
        self._seeds[starting] = seeds[starting]
        self._ages[starting] = 0

    def set_action_masks(self, action_masks: Array | None) -> None:
        self._masks = action_masks

    def act(self, observations: Any, *, deterministic: bool = True) -> Array:
        return self.act_in(np.ones(_count(observations), np.bool_), observations, deterministic=deterministic)

    def act_in(self, turns: Array, observations: Any, *, deterministic: bool = True) -> Array:
        if len(turns) != len(self._ages):
            self._resize(len(turns))
        rows = np.flatnonzero(turns)
        action_masks = self._next_masks(observations)
        first = self._ages[rows] == 0
        for transform in self._transforms:
            observations = transform(observations, rows, first)
        if deterministic:
            actions = self._predict(rows, observations, action_masks, deterministic=True)
        elif self._exploration_rate is not None:
            actions = self._explore(rows, self._predict(rows, observations, action_masks, deterministic=True))
        else:
            actions = self._sample(rows, observations, action_masks)
        self._ages[rows] += 1
        return actions

    def _next_masks(self, observations: Any) -> Array | None:
        """Return the masks for this one action, so that no later action is ever taken under stale ones."""
        if not self.uses_masks:
            return None
        action_masks = self._masks
        self._masks = None
        if action_masks is None:
            action_masks = masks.observed_masks(self.observation_space, self.action_space, observations)
        if action_masks is None:
            raise MissingOption(_NO_MASKS, "use_masking", False)
        return action_masks

    def _predict(self, rows: Array, observations: Any, action_masks: Array | None, *, deterministic: bool) -> Array:
        first = self._ages[rows] == 0
        state = None
        if self._state is not None:
            state = tuple(np.where(first[:, None], 0, part[:, rows]) for part in self._state)
        keywords = {} if action_masks is None else {"action_masks": action_masks}
        actions, state = self.model.predict(observations, state, first, deterministic, **keywords)
        if state is not None:
            self._keep(rows, state)
        return np.asarray(actions)

    def _keep(self, rows: Array, state: Any) -> None:
        if not (isinstance(state, tuple) and all(np.shape(part)[1:-1] == (len(rows),) for part in state)):
            raise InputError(
                "this model's state is not a tuple of arrays of shape (layers, episodes, units), as RecurrentPPO's "
                "is: give an object with act(observations, deterministic=...) and start(starting, seeds)"
            )
        self._is_recurrent = True
        if self._state is None:
            self._state = tuple(np.zeros((len(part), len(self._ages), part.shape[2]), part.dtype) for part in state)
        for kept, part in zip(self._state, state, strict=True):
            kept[:, rows] = part

    def _generator(self, row: int) -> np.random.Generator:
        """Return the noise of a row's present step, which depends on its episode's seed and on no other row."""
        return np.random.default_rng([self._seeds[row], self._ages[row] + 1])

    def _explore(self, rows: Array, greedy_actions: Array) -> Array:
        """Act epsilon-greedily. SB3 tosses one coin for a whole batch, which would tie its episodes together."""
        assert self._exploration_rate is not None
        actions = greedy_actions.copy()
        for place, row in enumerate(rows):
            generator = self._generator(row)
            if generator.random() < self._exploration_rate:
                actions[place] = self.action_space.start + generator.integers(self.action_space.n)
        return actions

    def _sample(self, rows: Array, observations: Any, action_masks: Array | None) -> Array:
        """SB3 samples from torch's global generator, so each row is asked alone with that generator seeded."""
        actions = []
        with _borrowed_generator(self.model) as torch_generator, _borrowed_gsde_actors(self.model) as gsde_actors:
            for place, row in enumerate(rows):
                alone = slice(place, place + 1)
                for actor in gsde_actors:  # The noise of gSDE is a matrix, which holds for a whole episode.
                    torch_generator.manual_seed(int(self._seeds[row]))
                    actor.action_dist.sample_weights(actor.log_std)
                torch_generator.manual_seed(int(self._generator(row).integers(2**63)))
                row_mask = None if action_masks is None else action_masks[alone]
                actions.append(self._predict(rows[alone], _take(observations, alone), row_mask, deterministic=False))
        return np.concatenate(actions)


@contextlib.contextmanager
def _borrowed_generator(model: Any) -> Iterator[Any]:
    """Yield torch's global generator for the model's device, and afterwards give it back the state that it had."""
    import torch

    device = torch.device(getattr(network_of(model), "device", "cpu"))
    generator = torch.cuda.default_generators[device.index or 0] if device.type == "cuda" else torch.default_generator
    state = generator.get_state()
    try:
        yield generator
    finally:
        generator.set_state(state)


@contextlib.contextmanager
def _borrowed_gsde_actors(model: Any) -> Iterator[list[Any]]:
    """Yield the model's actor if it explores by gSDE, and afterwards give it back the noise that it had."""
    from stable_baselines3.common.distributions import StateDependentNoiseDistribution

    network = network_of(model)
    actor = getattr(network, "actor", network)
    distribution = getattr(actor, "action_dist", None)
    if not isinstance(distribution, StateDependentNoiseDistribution):
        yield []
        return
    attributes = dict(vars(distribution))
    try:
        yield [actor]
    finally:
        vars(distribution).update(attributes)
