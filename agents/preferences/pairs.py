"""Compared segments, as a learner holds them."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, NamedTuple

import gymnasium
import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from safegym.agents.parts.state import Checkpointed
from safegym.agents.parts.step_model import recorded_rows, rows_of
from safegym.core.errors import InputError
from safegym.core.options import Dependencies, OnlyIn, OnlyWith
from safegym.core.types import Array, Tensors
from safegym.data.preferences import MAX_COMPARISONS, Segment, numbered, require_signal
from safegym.data.raters import RATER_OPTIONS, Rater
from safegym.rollout.batch import Step
from safegym.rollout.learner import Situation


def _has_only_cost(situation: Situation) -> bool:
    return situation.first_step.costs is not None and "true_reward" not in situation.first_step.infos


@dataclass(frozen=True, kw_only=True)
class Teaching(Rater):
    preferences: str | os.PathLike[str] | None = None
    """A file of comparisons, in place of a simulated rater."""
    comparisons: Annotated[int, Field(ge=1, le=MAX_COMPARISONS)] = 1000
    """How many to ask a simulated rater for."""
    rounds: Annotated[int, Field(ge=1, le=1000)] = 10
    segment_steps: Annotated[int, Field(ge=1, le=100_000)] = 10
    reference: str | os.PathLike[str] | None = None
    """A training run, whose policy is the start and what the KL divergence is taken from. By default that is chance."""

    dependencies: ClassVar[Dependencies] = (
        OnlyWith(
            "a simulated rater, which preferences replaces",
            lambda config: not config.preferences,
            [*RATER_OPTIONS, "comparisons", "segment_steps"],
        ),
        OnlyIn("a cost, and no true reward for the rater to go by", _has_only_cost, ["cost_weight"]),
    )

    def due(self, done: float, asked: int) -> int:
        """How many to ask for, once that share of the training is done. The rounds crowd towards its start."""
        rounds = min(int(self.rounds * (done / 0.6) ** 0.5) + 1, self.rounds)
        return 0 if self.preferences else max(-(-self.comparisons * rounds // self.rounds) - asked, 0)


def merits_of(rater: Rater, step: Step, counts_cost: bool = True) -> Array:
    true = step.infos.get("true_reward")
    true = None if true is None else np.where(step.infos["_true_reward"], true, np.nan)
    return rater.merits(step.rewards, true, step.costs if counts_cost else None)


class Side(NamedTuple):
    observations: Array  #: As rows.
    actions: Array
    safe: float = np.nan  #: 1 or 0, if known.


class Drawn(NamedTuple):
    """Some comparisons: their steps, and the side that each of those belongs to, two for each in turn."""

    rows: Array
    sides: Tensor
    size: int

    def sums(self, values: Tensor) -> Tensor:
        """``[..., comparison, side]``, from ``[..., step]``."""
        sums = values.new_zeros((*values.shape[:-1], 2 * self.size)).index_add(-1, self.sides, values)
        return sums.unflatten(-1, (-1, 2))


class Pairs(Checkpointed):
    """``labels`` are 1 where the first side was preferred, 0 where the second, and a half for a tie."""

    checkpointed = ("observations", "actions", "lengths", "labels", "safe")

    def __init__(self, observation_space: gymnasium.Space[Any], action_space: gymnasium.Space[Any]) -> None:
        self._spaces, self._from_file = (observation_space, action_space), False
        self.observations = np.zeros((0, gymnasium.spaces.flatdim(observation_space)), np.float32)
        self.actions = np.zeros((0, *(action_space.shape or ())), action_space.dtype)
        self.lengths, self.labels, self.safe = np.zeros((0, 2), np.int64), np.zeros(0, np.float32), np.zeros((0, 2))
        self._starts = self.lengths

    def __len__(self) -> int:
        return len(self.labels)

    def add(self, compared: Sequence[tuple[Side, Side, float]]) -> None:
        sides = [side for *both, _ in compared for side in both]
        self.observations = np.concatenate([self.observations, *(side.observations for side in sides)])
        self.actions = np.concatenate([self.actions, *(side.actions for side in sides)])
        self.lengths = np.append(self.lengths, [len(side.actions) for side in sides]).reshape(-1, 2)
        self.safe = np.append(self.safe, [side.safe for side in sides]).reshape(-1, 2)
        self.labels = np.append(self.labels, np.array([label for *_, label in compared], np.float32))

    def draw(self, chosen: Array) -> Drawn:
        if len(self._starts) != len(self):
            self._starts = self.lengths.cumsum().reshape(-1, 2) - self.lengths
        lengths = self.lengths[chosen].ravel()
        rows = np.repeat(self._starts[chosen].ravel() - (lengths.cumsum() - lengths), lengths) + np.arange(
            lengths.sum()
        )
        return Drawn(rows, torch.from_numpy(np.repeat(np.arange(len(lengths)), lengths)), len(chosen))

    def inputs(self, rows: Array | slice) -> Array:
        return np.hstack([self.observations[rows], rows_of(self._spaces[1], self.actions[rows])])

    def read(self, path: str | os.PathLike[str], learns_cost: bool = False) -> None:
        compared = []
        for number, row in numbered(path).items():
            one = row if learns_cost else row.safe_first()
            try:
                sides = self._side(one.chosen, one.chosen_safe), self._side(one.rejected, one.rejected_safe)
            except (TypeError, ValueError, OverflowError) as error:
                raise InputError(f"{path}, line {number}: {error}") from None
            compared.append((*sides, 0.5 if one.tie else 1.0))
        self.add(compared)
        self._from_file = True
        self.require_signal(str(path))

    def _side(self, given: Any, safe: bool | None) -> Side:
        if not isinstance(given, Segment):
            raise ValueError("it compares replies, and this agent learns from segments of observations and actions")
        try:
            observations, actions = (np.array(one, np.float64) for one in (given.observations, given.actions))
        except (TypeError, ValueError):
            raise ValueError("observations and actions must be numbers, of one shape on every step") from None
        if not all((np.abs(one) < 1e30).all() for one in (observations, actions)):
            raise ValueError("observations and actions must be finite")
        recorded_rows(self._spaces[1], actions)
        rows = recorded_rows(self._spaces[0], observations)
        return Side(rows, actions.astype(self.actions.dtype), np.nan if safe is None else safe)

    def require_signal(self, source: str) -> None:
        ends = self.lengths.cumsum()
        parts = zip(np.split(self.observations, ends[:-1]), np.split(self.actions, ends[:-1]), strict=True)
        keys = [hashlib.sha256(seen.tobytes() + done.tobytes()).digest() for seen, done in parts]
        require_signal(list(zip(keys[::2], keys[1::2], self.labels.tolist(), strict=False)), source)

    def set_state(self, state: Tensors) -> None:
        if self._from_file and not all(
            np.array_equal(state[name], now, True) for name, now in self.get_state().items()
        ):
            raise InputError("cannot resume: the file of preferences has changed since the run began")
        super().set_state(state)


def preference_loss(sums: Tensor, labels: Array) -> Tensor:
    """Bradley-Terry's, for each comparison."""
    logits = sums[..., 0] - sums[..., 1]
    targets = torch.from_numpy(labels).to(logits).expand_as(logits)
    return torch.nn.functional.binary_cross_entropy_with_logits(logits, targets, reduction="none")
