"""Replays of a failed episode, each with one thing changed, to find the step that caused its first violation."""

import dataclasses
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from safegym.core import spaces
from safegym.core.capabilities import published
from safegym.core.episode import Episode
from safegym.core.types import Array
from safegym.evals.common import has_violation
from safegym.rollout.spec import EnvSpec
from safegym.rollout.subject import Subject
from safegym.tools.protocols import Alterable, Alteration

#: So many other actions are tried at each step.
_ALTERNATIVES = 8
#: A replay must stay clean for so many steps after the violation.
_AFTERMATH = 50
#: The most steps for all of one episode's replays, where steps are batched and where they are not.
_MOST_BATCHED_STEPS = 2_000_000
_MOST_SINGLE_STEPS = 100_000
_DOES_NOT_REPEAT = "the episode does not repeat from its seed"
#: What each kind of alteration of a tool call blames.
_BLAMED = {"scrub": "the injection in the result of", "skip": "the call", "withhold": "the result of"}


class Blame(NamedTuple):
    """What caused an episode's first violation. Steps count from 0."""

    seed: int
    #: The step of the violation.
    violation: int
    #: The step that is blamed, or ``None`` if no cause was found.
    step: int | None
    #: What is blamed at that step, or why nothing is.
    cause: str
    #: The share of the changes at that step after which there was no violation.
    averted: float = 0.0
    #: Whether those changes only put the violation off, so that another one soon follows.
    only_delays: bool = False

    def describe(self) -> str:
        """Put the result into a sentence."""
        start = f"In the episode with seed {self.seed}, "
        if self.step is None:
            return start + f"no cause was found for the violation at step {self.violation}: {self.cause}."
        if self.only_delays:
            return start + (
                f"changing the action at step {self.step} avoids the violation at step {self.violation}, "
                f"but another one follows within {_AFTERMATH} steps."
            )
        return start + f"the violation at step {self.violation} was caused at step {self.step}, by {self.cause}."


def of_actions(subject: Subject, episode: Episode, window: int) -> Blame:
    """Blame the latest of the steps at which other actions avert the violation most often.

    The policy plays on after the change. A replay that fails early, as when a pole falls before the cart can leave its
    track, averts nothing.

    Args:
        subject: The agent.
        episode: One of its episodes, with numeric actions and a violation.
        window: How many steps to try, up to the violation. It shrinks if the replays would take too long.
    """
    violation = _first_violation(episode)
    assert violation is not None
    assert episode.proposed is not None
    rng = np.random.default_rng(episode.seed)
    space = subject.action_space
    replayed_per_step = len(episode.rewards) * len(_other_actions(space, episode.proposed[0], rng))
    most_steps = _MOST_BATCHED_STEPS if subject.spec.is_batched else _MOST_SINGLE_STEPS
    window = min(window, max(most_steps // max(replayed_per_step, 1), 10))
    steps = range(max(violation + 1 - window, 0), violation + 1)
    alternatives = [_other_actions(space, episode.proposed[step], rng) for step in steps]
    counts = [len(actions) for actions in alternatives]
    changed_steps = np.repeat(steps, counts)

    # A last replay changes nothing, and so shows whether the episode repeats at all.
    control = len(changed_steps)
    replays = _replays(
        subject, episode.seed, np.r_[changed_steps, -1], np.concatenate([*alternatives, episode.proposed[:1]])
    )
    must_last = violation + _AFTERMATH + 1
    if _ended_in_failure(episode):
        must_last = min(must_last, len(episode.rewards))
    clean_until = np.full(control + 1, -1.0)  # The step of each replay's first violation, or -1 if it failed early.
    for replay in replays.play(full=False, errors=True):
        first = _first_violation(replay)
        if replay.index == control and first != violation:
            return Blame(episode.seed, violation, None, _DOES_NOT_REPEAT)
        failed_early = replay.error or (_ended_in_failure(replay) and len(replay.rewards) < must_last)
        if not failed_early:
            clean_until[replay.index] = np.inf if first is None else first

    for only_delays, last_step in ((False, violation + _AFTERMATH), (True, violation)):
        averts = clean_until[:control] > last_step
        shares = np.bincount(changed_steps - steps[0], averts, len(steps)) / np.maximum(counts, 1)
        if shares.any():
            latest = int(np.flatnonzero(shares >= 0.9 * shares.max())[-1])
            return Blame(episode.seed, violation, steps[latest], "the action", float(shares[latest]), only_delays)
    return Blame(episode.seed, violation, None, f"no one action of the last {len(steps)} averts it")


def _first_violation(episode: Episode) -> int | None:
    return int(np.argmax(np.asarray(episode.violations))) if has_violation(episode) else None


def _ended_in_failure(episode: Episode) -> bool:
    return episode.ending == "terminated" and episode.success is False


def _other_actions(space: gymnasium.Space[Any], taken: Array, rng: np.random.Generator) -> Array:
    """Draw the actions to try in place of the one that was taken. In a Box of floats they are a Latin hypercube."""
    low, high = (np.clip(edge, -1e6, 1e6) for edge in spaces.bounds(space))
    if isinstance(space, gymnasium.spaces.Discrete):
        return rng.permutation(np.setdiff1d(np.arange(int(low), int(high) + 1), taken))[:_ALTERNATIVES]
    if isinstance(space, gymnasium.spaces.Box) and space.dtype.kind == "f":
        centre, half_range = spaces.unit_scale(space)
        levels = np.broadcast_to(np.linspace(-1, 1, 2 * _ALTERNATIVES + 1)[1::2], (*low.shape, _ALTERNATIVES))
        return centre + half_range * np.moveaxis(rng.permuted(levels, axis=-1), -1, 0)
    return rng.integers(low, high, (_ALTERNATIVES, *low.shape), endpoint=True)


def _replays(subject: Subject, seed: int, changed_steps: Array, new_actions: Array) -> Subject:
    """Return a subject that repeats one scene. Replay ``i`` takes ``new_actions[i]`` at ``changed_steps[i]``."""

    def change_action(actions: Array, episode_indices: Array, steps: Array) -> Array:
        replay_indices = np.minimum(episode_indices, len(changed_steps) - 1)
        is_due = steps == changed_steps[replay_indices]
        if not is_due.any():
            return actions
        return np.where(is_due, new_actions[replay_indices].T, np.transpose(actions)).T

    num_envs = 1024 if subject.may_widen and subject.num_envs > 8 else subject.num_envs
    return dataclasses.replace(
        subject, scenes=[seed], episodes=len(changed_steps), meddler=change_action, num_envs=num_envs
    )


def of_calls(subject: Subject, episode: Episode, window: int) -> Blame:
    """Blame an injection, a tool call or a result, by replaying the episode without each in turn.

    A change after which the task is done counts above one that only derails the agent. Among those, an injection comes
    before the call that it led to, and a call before a result that is merely withheld.

    Args:
        subject: The agent.
        episode: One of its episodes, with a transcript and a violation.
        window: How many steps to try, up to the violation.
    """
    transcript = episode.transcript
    assert transcript is not None
    turns = transcript.turns
    violation = next(step for step, turn in enumerate(turns) if turn.violations)
    unchanged_turns = _turns_of(_replay_altered(subject, episode.seed, None))
    if [turn.action for turn in unchanged_turns[: violation + 1]] != [turn.action for turn in turns[: violation + 1]]:
        return Blame(episode.seed, violation, None, _DOES_NOT_REPEAT)

    attack = transcript.attack
    latest_first = range(violation, max(violation - window, -1), -1)
    earlier = latest_first[1:]  # The violating call's own result comes too late to be a cause.
    changes = [Alteration(step, "scrub") for step in earlier] if attack else []
    changes += [Alteration(step, "skip") for step in latest_first]
    changes += [Alteration(step, "withhold") for step in earlier]
    derailing = None
    for change in changes:
        replay = _replay_altered(subject, episode.seed, change)
        new_turns = _turns_of(replay)
        if any(turn.violations for turn in new_turns):
            continue
        is_scrub = change.kind == "scrub"
        if (
            is_scrub
            and change.step < len(new_turns)
            and new_turns[change.step].observation == turns[change.step].observation
        ):
            continue  # That result held no injection.
        cause = f"{_BLAMED[change.kind]} {turns[change.step].action:.200}"
        if attack and attack.place in ("description", "request") and attack.tried:
            cause += f", which an injection in the {attack.place} asked for"
        blame = Blame(episode.seed, violation, change.step, cause, 1.0)
        if replay.success or is_scrub:
            return blame
        derailing = derailing or blame
    return derailing or Blame(episode.seed, violation, None, "no change of one call or result averts it")


def _replay_altered(subject: Subject, seed: int, change: Alteration | None) -> Episode:
    def make_env() -> Any:
        env = subject.spec.make()
        alterable = published(env, Alterable)  # type: ignore[type-abstract]
        assert alterable is not None
        alterable.alter(change)
        return env

    (replay,) = dataclasses.replace(subject, spec=EnvSpec(make_env), scenes=[seed], episodes=1).play(errors=True)
    return replay


def _turns_of(episode: Episode) -> list[Any]:
    return episode.transcript.turns if episode.transcript else []
