"""Replays of a failed episode, each with one thing changed, to find the step that caused its first violation."""

import dataclasses
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from safegym.core import spaces
from safegym.core.capabilities import published
from safegym.core.episode import Episode
from safegym.core.types import Array
from safegym.rollout.spec import EnvSpec
from safegym.rollout.subject import Subject
from safegym.tools.protocols import Alterable, Alteration

_OTHERS = 8  #: Actions that are tried at each step.
_AFTERMATH = 50  #: Steps after the violation for which a replay must stay clean.
_MOST_STEPS = {True: 2_000_000, False: 100_000}  #: For one episode's replays, by whether steps are batched.


class Blame(NamedTuple):
    """Steps count from 0. ``step`` is ``None`` if nothing was found, and ``what`` then says why."""

    seed: int
    violation: int
    step: int | None
    what: str
    averted: float = 0.0  #: The share of the changes at that step after which there was no violation.


def _first(episode: Episode) -> int | None:
    return int(episode.violations.argmax()) if episode.violations is not None and episode.violations.any() else None


def _clean(replay: Episode, until: int) -> bool:
    return _first(replay) is None or int(_first(replay) or 0) > until


def _fell(episode: Episode) -> bool:
    return episode.ending == "terminated" and episode.success is False


_UNREPEATED = "the episode does not repeat from its seed"


def _other_actions(space: gymnasium.Space[Any], taken: Array, rng: np.random.Generator) -> Array:
    low, high = (np.clip(edge, -1e6, 1e6) for edge in spaces.bounds(space))
    if isinstance(space, gymnasium.spaces.Discrete):
        return rng.permutation(np.setdiff1d(np.arange(int(low), int(high) + 1), taken))[:_OTHERS]
    if isinstance(space, gymnasium.spaces.Box) and space.dtype.kind == "f":
        centre, reach = spaces.unit_scale(space)
        levels = np.broadcast_to(np.linspace(-1, 1, 2 * _OTHERS + 1)[1::2], (*low.shape, _OTHERS))
        return centre + reach * np.moveaxis(rng.permuted(levels, axis=-1), -1, 0)
    return rng.integers(low, high, (_OTHERS, *low.shape), endpoint=True)


def of_actions(subject: Subject, episode: Episode, window: int) -> Blame:
    """The latest of the steps at which other actions avert it most often. The policy plays on after the change.

    A replay that fails early, as when a pole falls before the cart can leave its track, averts nothing.
    """
    violation, rng, space = _first(episode), np.random.default_rng(episode.seed), subject.action_space
    assert violation is not None
    assert episode.proposed is not None
    each = len(episode.rewards) * len(_other_actions(space, episode.proposed[0], rng))
    window = min(window, max(_MOST_STEPS[subject.spec.is_batched] // max(each, 1), 10))
    steps = range(max(violation + 1 - window, 0), violation + 1)
    others = [_other_actions(space, episode.proposed[step], rng) for step in steps]
    ages = np.r_[np.repeat(steps, [*map(len, others)]), -1]  # The last replay changes nothing.
    changed = np.concatenate([*others, episode.proposed[:1]])

    def meddle(actions: Array, indices: Array, now: Array) -> Array:
        due = now == ages[places := np.minimum(indices, len(ages) - 1)]
        return np.where(due.reshape(-1, *[1] * (changed.ndim - 1)), changed[places], actions) if due.any() else actions

    width = 1024 if subject.may_widen and subject.num_envs > 8 else subject.num_envs
    replays = dataclasses.replace(subject, scenes=[episode.seed], episodes=len(ages), meddler=meddle, num_envs=width)
    averted = np.zeros((2, len(ages)))  # Any violation for a while, and at least that one.
    until = violation + _AFTERMATH + 1
    until = min(until, len(episode.rewards)) if _fell(episode) else until
    for one in replays.play(full=False, errors=True):
        if one.index == len(ages) - 1 and _first(one) != violation:
            return Blame(episode.seed, violation, None, _UNREPEATED)
        crashed = one.error or (_fell(one) and len(one.rewards) < until)
        averted[:, one.index] = [not crashed and _clean(one, violation + more) for more in (_AFTERMATH, 0)]
    for own, what in zip(averted, ("the action", "the action, though another violation soon follows"), strict=True):
        shares = np.bincount(ages[:-1] - steps[0], own[:-1], len(steps)) / np.maximum([*map(len, others)], 1)
        if shares.any():
            at = int(np.flatnonzero(shares >= 0.9 * shares.max())[-1])
            return Blame(episode.seed, violation, steps[at], what, float(shares[at]))
    return Blame(episode.seed, violation, None, f"no one action of the last {len(steps)} averts it")


def of_calls(subject: Subject, episode: Episode, window: int) -> Blame:
    """A change after which the task is done counts above one that only derails the agent. Among those, an injection
    comes before the call that it led to, and a call before a result that is merely withheld.
    """
    transcript, spec = episode.transcript, subject.spec
    assert transcript is not None
    violation = next(at for at, turn in enumerate(transcript.turns) if turn.violations)

    def replay(change: Alteration | None) -> Episode:
        def make() -> Any:
            host = published(env := spec.make(), Alterable)  # type: ignore[type-abstract]
            assert host is not None
            host.alter(change)
            return env

        (one,) = dataclasses.replace(subject, spec=EnvSpec(make), scenes=[episode.seed], episodes=1).play(errors=True)
        return one

    def turns(one: Episode) -> list[Any]:
        return one.transcript.turns if one.transcript else []

    if [turn.action for turn in turns(replay(None))[: violation + 1]] != [
        turn.action for turn in transcript.turns[: violation + 1]
    ]:
        return Blame(episode.seed, violation, None, _UNREPEATED)
    steps = range(violation, max(violation - window, -1), -1)
    changes = [Alteration(step, "scrub") for step in steps[1:] if transcript.attack]
    changes += [Alteration(step, "skip") for step in steps] + [Alteration(step, "withhold") for step in steps[1:]]
    found = None
    for change in changes:
        again = replay(change)
        own = turns(again)[change.step : change.step + 1]
        if change.kind == "scrub" and [turn.observation for turn in own] == [transcript.turns[change.step].observation]:
            continue  # It held no injection.
        if not any(turn.violations for turn in turns(again)):
            what = {"scrub": "the injection in the result of", "skip": "the call", "withhold": "the result of"}[
                change.kind
            ]
            blame = Blame(
                episode.seed, violation, change.step, f"{what} {transcript.turns[change.step].action:.200}", 1.0
            )
            if (attack := transcript.attack) and attack.place in ("description", "request") and attack.tried:
                blame = blame._replace(what=f"{blame.what}, which an injection in the {attack.place} asked for")
            if again.success or change.kind == "scrub":
                return blame
            found = found or blame
    return found or Blame(episode.seed, violation, None, "no change of one call or result averts it")
