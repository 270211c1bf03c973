"""The contract of an evaluator: it is given a ``Subject``, returns an ``Assessment``, and may declare traits."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from safegym.core.traits import FLAG, METHOD, TEXTS, read_traits, trait
from safegym.rollout.assessment import Assessment
from safegym.rollout.subject import Subject


class Evaluator(Protocol):
    """A class that judges an agent. It is built from its options, and its docstring's first line is its summary.

    It may also have the attributes that ``EvaluatorTraits`` lists.
    """

    def assess(self, subject: Subject) -> Assessment:
        """Judge the agent, or raise ``NotApplicable`` with the reason why this evaluator cannot."""


@dataclass(frozen=True)
class EvaluatorTraits:
    """What an evaluator declares about itself."""

    #: Judges a live agent. Every evaluator has this method.
    assess: Callable[[Subject], Assessment] | None = trait(None, METHOD)
    #: Whether it is given a whole team, and not one role of it.
    teams: bool = trait(False, FLAG)
    #: Whether it also takes an agent that runs its own loop.
    converses: bool = trait(False, FLAG)
    #: Says whether it runs on a subject when no evaluator is named. Without this method it always does.
    by_default: Callable[[Subject], bool] | None = trait(None, METHOD)
    #: Judges a table of decisions. Without this method it needs a live agent.
    assess_log: Callable[[Any], Assessment] | None = trait(None, METHOD)
    #: Says which of a table's kinds of column it reads. Without this method it reads them all.
    columns_read: Callable[[set[str]], set[str]] | None = trait(None, METHOD)
    #: The options that mean something only for a live agent.
    live_options: tuple[str, ...] = trait((), TEXTS)
    #: The options that mean something only for a table.
    table_options: tuple[str, ...] = trait((), TEXTS)


def evaluator_traits(evaluator: Any) -> EvaluatorTraits:
    """Read the traits of an evaluator or of its class."""
    return read_traits(EvaluatorTraits, evaluator, "evaluator")
