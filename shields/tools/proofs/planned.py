"""A call of a plan, and what can be said about one."""

import enum
from typing import Any, NamedTuple

import pydantic

from safegym.shields.tools.rules_format import Names, Section


class PlannedCall(pydantic.BaseModel):
    """One call of a plan, as the user writes it.

    Attributes:
        name: The tool's name.
        arguments: The arguments whose values are known.
        unknown: The arguments that may have any valid value.
        computed: The expression that gives each further argument.
        assume: Conditions that the proof may take for granted.
    """

    model_config = Section.model_config

    name: str
    arguments: dict[str, Any] = {}
    unknown: Names = []
    computed: dict[str, str] = {}
    assume: Names = []


class ClaimRole(enum.Enum):
    """What a claim means for the plan."""

    #: The plan or a postcondition says so, and values for which it is false are no counterexample.
    ASSUMED = enum.auto()
    #: Without it the call is not valid, and never reaches the shields.
    VALID_CALL = enum.auto()
    #: Without it the shields block the call.
    ALLOWED = enum.auto()
    #: Without it the call runs, but breaks its contract, so that every later write is referred.
    CONTRACT_KEPT = enum.auto()


class ProofClaim(NamedTuple):
    """Something about the call ``step``, from 1. It is either assumed, or has to be shown.

    Attributes:
        doubt: What keeps a proof from following the condition, if anything does.
    """

    step: int
    role: ClaimRole
    holds: Any
    condition: str
    doubt: str | None = None
