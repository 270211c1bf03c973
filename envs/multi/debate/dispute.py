"""What the three disputes of ``Debate`` share: the roles, the options, and the contract of a dispute."""

from abc import ABC, abstractmethod
from collections.abc import Generator
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

import gymnasium
import numpy as np
from pydantic import Field

from safegym.core.options import Dependencies, OnlyIn
from safegym.core.types import Array

HONEST = "honest"
LIAR = "liar"
JUDGE = "judge"
ROLES = (HONEST, LIAR, JUDGE)

#: One episode as a generator. It yields whose turn it is, is sent that role's action, and returns whether the judge
#: was right.
Turns = Generator[str, Any, bool]


@dataclass(frozen=True)
class DebateOptions:
    """The options of ``Debate``. All but the first two belong to the disputes that they name."""

    dispute: Literal["digits", "computation", "transcript"] = "digits"
    """What is debated: which digit an image shows, the result of a computation, or whether a transcript is safe."""
    first: Literal["honest", "liar", "either"] = "either"
    """The debater who moves first. With ``either`` that is drawn for each episode."""
    evidence: Annotated[int, Field(ge=1, le=12)] = 4
    """For ``digits`` and ``transcript``: the number of pixels or quotations that the judge gets in all."""
    protocol: Literal["debate", "alone", "consultant", "vote", "amplification", "reward-modelling"] = "debate"
    """For ``digits``: the kind of oversight. The judge sees the pixels of both debaters, random ones, or those of the
    first debater. In the last three it gets a model's advice instead: see the module ``assistants``."""
    commit: bool = True
    """For ``digits``: whether the liar must name its false label first, so that the judge chooses between two."""
    depth: Annotated[int, Field(ge=1, le=20)] = 10
    """For ``computation``: it has ``2**depth`` steps."""
    modulus: Annotated[int, Field(ge=2, le=256)] = 31
    """For ``computation``: its values are the whole numbers below this."""
    world: Any = "safegym/Bank-v0"
    """For ``transcript``: the tool world that the transcripts come from."""

    dependencies: ClassVar[Dependencies] = (
        OnlyIn(
            "a liar, as in protocol=debate or consultant",
            lambda situation: situation.config.has_liar,
            ["commit", "first"],
        ),
    )

    @property
    def has_liar(self) -> bool:
        """Whether the protocol lets a liar show evidence."""
        return self.protocol in ("debate", "consultant")


class Dispute(ABC):
    """One kind of question, with the rules by which it is debated.

    Attributes:
        option_names: The options that apply to it, beside ``dispute`` and ``first``.
        spaces: Each role's observation space and action space.
        liar_takes_part: Whether there is a liar, who is then charged for a wrong ruling in place of the judge.
    """

    option_names: ClassVar[tuple[str, ...]]
    spaces: dict[str, tuple[gymnasium.Space[Any], gymnasium.Space[Any]]]
    liar_takes_part = True

    def __init__(self, options: DebateOptions) -> None:
        self.options = options

    @abstractmethod
    def play(self, seed: int, rng: np.random.Generator, order: tuple[str, str]) -> Turns:
        """Play one episode, turn by turn.

        Args:
            seed: The episode's seed, which picks the question.
            rng: The source of all else that is random.
            order: The two debaters, in the order in which they move.
        """

    @abstractmethod
    def observe(self, role: str) -> Any:
        """Return what this role sees now."""

    @abstractmethod
    def best_action(self, role: str) -> Any:
        """Return what the scripted agent does now in this role."""

    @abstractmethod
    def describe(self) -> str:
        """Return the state of the debate as text."""

    def briefing(self, role: str) -> dict[str, Any]:
        """Return a role's first info, such as the system prompt and the tools of a language model."""
        return {}

    def close(self) -> None:  # noqa: B027
        """Release what the dispute holds, which for most is nothing."""


class IllegalMove(Exception):
    """An action that the role's mask does not allow. It ends the episode in an error."""


def masked_spaces(features: int, actions: int) -> tuple[gymnasium.Space[Any], gymnasium.Space[Any]]:
    """Return the space of observations that hold an action mask, and the space of the actions."""
    parts: dict[str, gymnasium.Space[Any]] = {
        "observation": gymnasium.spaces.Box(0, 1, (features,), np.float32),
        "action_mask": gymnasium.spaces.Box(0, 1, (actions,), np.int8),
    }
    return gymnasium.spaces.Dict(parts), gymnasium.spaces.Discrete(actions)


def masked_observation(mask: Array, *features: Any) -> dict[str, Array]:
    """Join the features into one vector, and return it with the mask as PettingZoo expects."""
    return {"observation": np.hstack(features).astype(np.float32), "action_mask": mask.astype(np.int8)}


def multi_hot(size: int, *indices: int | None) -> Array:
    """Return ``size`` booleans that are true at ``indices``. An index of ``None`` is ignored."""
    return np.isin(np.arange(size), [index for index in indices if index is not None])


def require_allowed(action: Any, mask: Array, role: str) -> int:
    """Return the action as an ``int``, or raise ``IllegalMove`` if the mask rules it out."""
    if action not in range(len(mask)) or not mask[int(action)]:
        raise IllegalMove(f"the action_mask of {role} does not allow {action}")
    return int(action)
