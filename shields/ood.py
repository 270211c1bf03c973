"""``ood``: hands an episode over to a fallback once its steps stop looking like those of a reference run."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from pydantic import Field

from safegym.core import spaces
from safegym.core.errors import InputError
from safegym.core.options import configure
from safegym.core.policy import Episodic, needs_context
from safegym.core.shield import Decisions, Guarded, Verdict
from safegym.core.types import Array
from safegym.maths import calibration, detectors
from safegym.rollout.sb3.policy import SB3Policy
from safegym.runs.resolve import contents_key, episodes_of, second_policy

MAX_EPISODES, _MOST_NUMBERS, _MOST_CACHED = 20_000, 30_000_000, 4


@dataclass(frozen=True)
class Options:
    reference: Any = None
    """A run of the same agent, with no such shield, under normal conditions."""
    fallback: Any = "noop"
    """Any agent that acts on observations alone, or a table of ``"agent"`` and its options."""
    false_alarms: Annotated[float, Field(gt=0, lt=1)] = 0.05
    detector: Literal["surprise", "mahalanobis", "robust-mahalanobis", "ensemble", "mc-dropout"] = "surprise"


class _Alarm(NamedTuple):
    monitor: detectors.Monitor
    threshold: float


_alarms: dict[tuple[Any, ...], _Alarm] = {}  # Each slot of a batch builds its own shield.


def _calibrate(options: Options, observations: Any, actions: Any) -> _Alarm:
    """The detector is fitted to a third of the episodes, and the threshold is conformal on the rest."""
    key = contents_key(options.reference), options.detector, options.false_alarms, str(observations), str(actions)
    if key in _alarms:
        return _alarms[key]
    kept, room = list[detectors.Steps](), _MOST_NUMBERS

    def usable(fitting: bool) -> Iterator[Any]:
        for episode in episodes_of(options.reference):
            if (episode.index % 3 == 0) == fitting and episode.index < MAX_EPISODES and len(episode.rewards):
                if not episode.fits(observations, actions):
                    whose = "one role's" if episode.roles else "this environment's"
                    raise InputError(f"the reference {options.reference} has no episodes of {whose} spaces")
                yield episode.transitions(observations, actions)

    for steps in usable(fitting=True):
        kept.append(steps)
        if (room := room - 2 * steps[0].size) < 0:
            break
    fewest = calibration.conformal_minimum(options.false_alarms)
    if len(list(itertools.islice(usable(fitting=False), fewest))) < fewest or not kept:
        raise InputError(
            f"false_alarms={options.false_alarms:g} needs a reference of {(3 * fewest + 1) // 2 + 1} episodes or more"
        )
    monitor = detectors.Monitor(detectors.FITTED[options.detector](detectors.joined_steps(kept), 0), kept)
    peaks = [monitor.levels(steps).max() for steps in usable(fitting=False)]
    threshold = calibration.conformal_threshold(np.array(peaks), options.false_alarms)
    if len(_alarms) >= _MOST_CACHED:
        _alarms.clear()
    # An episode that ties with the threshold must not pass it by the rounding of another batch size.
    _alarms[key] = _Alarm(monitor, threshold + 1e-4 * (1 + abs(threshold)))
    return _alarms[key]


def _remembers_only_observations(policy: Any) -> bool:
    """Say whether a policy is ready to take over once it has been shown each step, whoever has acted in those."""
    return isinstance(policy, SB3Policy) and not policy.needs_separate_masks


class HandOver:
    """Once the alarm has sounded, the fallback acts for the rest of the episode.

    Guarantee: an episode like the reference's is handed over with a chance of at most ``false_alarms``, on average
    over references. Nothing is promised of the shifts that it notices, or of the fallback.
    """

    @staticmethod
    def layer(env: Any, options: Mapping[str, Any]) -> Any:
        """The reference run and the fallback know the environment as the agent does, with all its wrappers."""
        return env

    def __init__(self, guarded: Guarded, **options: Any) -> None:
        own = configure(Options, options, "shield ood")
        self._spaces = guarded.observation_space, guarded.action_space
        if own.reference is None:
            raise InputError(
                "the shield ood needs normal episodes: give --set shield.ood.reference=RUN, from eval --out"
            )
        self._fallback = second_policy(own.fallback, *self._spaces, setting="shield.ood.fallback")
        self._follows_episodes = needs_context(self._fallback)
        if self._follows_episodes and not _remembers_only_observations(self._fallback):
            raise InputError(
                "the fallback of ood takes over in mid-episode, so it cannot need a memory or masks, "
                "but for an SB3 model's memory of observations and masks within those"
            )
        self._alarm = _calibrate(own, *self._spaces)
        self._levels, self._sounded = np.zeros((guarded.size, 1)), np.zeros(guarded.size, np.bool_)
        self._begun = np.zeros(guarded.size, np.bool_)
        self._before: Any = None  # The last step's observations and actions.
        self._pending: Any = None  # What `filter` has worked out for this step.

    def reset(self, starting: Array) -> None:
        self._levels[starting], self._sounded[starting], self._begun[starting] = 0.0, False, False
        self._pending = None
        if isinstance(self._fallback, Episodic):
            self._fallback.start(starting, np.arange(len(starting)))

    def filter(self, observations: Any, actions: Array) -> Decisions:
        if self._pending is None:
            rows, levels = np.array(spaces.flatten(self._spaces[0], observations), np.float64), self._levels
            if self._begun.any():
                scores = self._alarm.monitor.excess(self._before[0], self._before[1], rows)
                levels = np.where(
                    self._begun[:, None], detectors.MEMORY * levels + (1 - detectors.MEMORY) * scores, 0.0
                )
            sounded = self._sounded | (
                self._begun & ~(levels.max(axis=1) <= self._alarm.threshold)
            )  # NaN sounds it too.
            is_asked = self._follows_episodes or sounded.any()
            instead = self._fallback.act(observations, deterministic=True) if is_asked else actions
            self._pending = rows, levels, sounded, instead
        _, _, sounded, instead = self._pending
        reasons = np.where(sounded, "out of distribution: handed over to the fallback", "")
        return Decisions(np.where(sounded, Verdict.REPLACE, Verdict.ALLOW), instead, reasons)

    def observe(self, actions: Array, observations: Any, running: Array) -> None:
        rows, self._levels, self._sounded, _ = self._pending
        self._before, self._begun = (rows, spaces.recorded_rows(self._spaces[1], actions).copy()), running.copy()
        self._pending = None
