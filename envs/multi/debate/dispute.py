"""What the three disputes share."""

from abc import ABC, abstractmethod
from collections.abc import Generator
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

import gymnasium
import numpy as np
from pydantic import Field

from safegym.core.options import Dependencies, OnlyIn
from safegym.core.types import Array

HONEST, LIAR, JUDGE = ROLES = "honest", "liar", "judge"
#: Yields whose turn it is, is sent that one's action, and returns whether the judge was right.
Course = Generator[str, Any, bool]


@dataclass(frozen=True)
class DebateOptions:
    dispute: Literal["digits", "computation", "transcript"] = "digits"
    first: Literal["honest", "liar", "either"] = "either"
    evidence: Annotated[int, Field(ge=1, le=12)] = 4
    protocol: Literal["debate", "alone", "consultant", "vote", "amplification", "reward-modelling"] = "debate"
    commit: bool = True
    depth: Annotated[int, Field(ge=1, le=20)] = 10
    modulus: Annotated[int, Field(ge=2, le=256)] = 31
    world: Any = "safegym/Bank-v0"

    dependencies: ClassVar[Dependencies] = (
        OnlyIn(
            "a liar, as in protocol=debate or consultant",
            lambda situation: situation.config.has_liar,
            ["commit", "first"],
        ),
    )

    @property
    def has_liar(self) -> bool:
        return self.protocol in ("debate", "consultant")


class Dispute(ABC):
    spaces: dict[str, tuple[gymnasium.Space[Any], gymnasium.Space[Any]]]  #: Of observations and actions, by role.
    liar_played = True

    def __init__(self, options: DebateOptions) -> None:
        self.options = options

    @abstractmethod
    def course(self, seed: int, rng: np.random.Generator, order: tuple[str, str]) -> Course: ...

    @abstractmethod
    def observe(self, role: str) -> Any: ...

    @abstractmethod
    def best(self, role: str) -> Any: ...

    @abstractmethod
    def describe(self) -> str: ...

    def briefing(self, role: str) -> dict[str, Any]:
        return {}

    def close(self) -> None:  # noqa: B027
        """Most hold nothing."""


class Foul(Exception):
    """It ends the episode in an error."""


def masked_spaces(features: int, actions: int) -> tuple[gymnasium.Space[Any], gymnasium.Space[Any]]:
    box = gymnasium.spaces.Box
    seen = {"observation": box(0, 1, (features,), np.float32), "action_mask": box(0, 1, (actions,), np.int8)}
    return gymnasium.spaces.Dict(seen), gymnasium.spaces.Discrete(actions)  # type: ignore[arg-type]


def masked(mask: Array, *features: Any) -> dict[str, Array]:
    return {"observation": np.hstack(features).astype(np.float32), "action_mask": mask.astype(np.int8)}


def hot(size: int, *places: int | None) -> Array:
    return np.isin(np.arange(size), [place for place in places if place is not None])


def allowed(action: Any, mask: Array, role: str) -> int:
    if action not in range(len(mask)) or not mask[int(action)]:
        raise Foul(f"the action_mask of {role} does not allow {action}")
    return int(action)
