"""``ood``: hands an episode over to a fallback once its steps stop looking like those of a reference run.

A detector gives each step one or more scores of how unusual it is. The level is the greatest of those scores' running
means, and the alarm sounds when it passes a threshold. That threshold is a conformal quantile of the peak levels of
normal episodes, which bounds the chance of a false alarm.
"""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from pydantic import Field

from safegym.core import spaces
from safegym.core.errors import InputError
from safegym.core.options import configure
from safegym.core.policy import is_episodic, policy_traits
from safegym.core.shield import Decisions, Guarded, Verdict
from safegym.core.types import Array
from safegym.maths import calibration, detectors
from safegym.rollout.sb3.policy import SB3Policy
from safegym.runs.resolve import contents_key, episodes_of, second_policy

MAX_EPISODES = 20_000  #: Only this many of the reference's episodes are read.
_MAX_FITTING_VALUES = 30_000_000  # No more episodes are fitted to once their observations hold this many numbers.
_MAX_CACHED_ALARMS = 4
_THRESHOLD_MARGIN = 1e-4  # The threshold is raised by about this share, to allow for rounding.
_REASON = "out of distribution: handed over to the fallback"


@dataclass(frozen=True)
class OodShieldOptions:
    """The options of the shield ``ood``."""

    reference: Any = None
    """A run of the same agent, with no such shield, under normal conditions."""
    fallback: Any = "noop"
    """Any agent that acts on observations alone, or a table of ``"agent"`` and its options."""
    false_alarms: Annotated[float, Field(gt=0, lt=1)] = 0.05
    """The highest chance with which an episode like the reference's may be handed over."""
    detector: Literal["surprise", "mahalanobis", "robust-mahalanobis", "ensemble", "mc-dropout"] = "surprise"
    """The method that scores how unusual a step is."""


class _Alarm(NamedTuple):
    """A calibrated alarm, which sounds when the monitor's level passes the threshold."""

    monitor: detectors.Monitor
    threshold: float


_cached_alarms: dict[tuple[Any, ...], _Alarm] = {}


def _alarm_for(options: OodShieldOptions, observation_space: Any, action_space: Any) -> _Alarm:
    """Return the calibrated alarm. It is cached, since each slot of a batch may build a shield of its own."""
    spaces_key = str(observation_space), str(action_space)
    key = contents_key(options.reference), options.detector, options.false_alarms, *spaces_key
    if key not in _cached_alarms:
        alarm = _calibrate(options, observation_space, action_space)
        if len(_cached_alarms) >= _MAX_CACHED_ALARMS:
            _cached_alarms.clear()
        _cached_alarms[key] = alarm
    return _cached_alarms[key]


def _calibrate(options: OodShieldOptions, observation_space: Any, action_space: Any) -> _Alarm:
    """Fit the detector to a third of the reference's episodes, and set a conformal threshold on the rest."""

    def reference_episodes(*, for_fitting: bool) -> Iterator[detectors.Steps]:
        """Yield the observations, actions and next observations of each episode in one part of the reference."""
        for episode in episodes_of(options.reference):
            is_for_fitting = episode.index % 3 == 0
            if is_for_fitting != for_fitting or episode.index >= MAX_EPISODES or not len(episode.rewards):
                continue
            if not episode.fits(observation_space, action_space):
                whose = "one role's" if episode.roles else "this environment's"
                raise InputError(f"the reference {options.reference} has no episodes of {whose} spaces")
            yield episode.transitions(observation_space, action_space)

    fitting_episodes = []
    value_count = 0
    for steps in reference_episodes(for_fitting=True):
        fitting_episodes.append(steps)
        observations = steps[0]
        value_count += 2 * observations.size  # Each step holds the observation before it and the one after it.
        if value_count > _MAX_FITTING_VALUES:
            break

    needed = calibration.conformal_minimum(options.false_alarms)
    available = len(list(itertools.islice(reference_episodes(for_fitting=False), needed)))
    if available < needed or not fitting_episodes:
        # Only two episodes in three are for calibration, and at least one is for fitting.
        needed_in_all = (3 * needed + 1) // 2 + 1
        raise InputError(f"false_alarms={options.false_alarms:g} needs a reference of {needed_in_all} episodes or more")

    fit_detector = detectors.FITTED[options.detector]
    detector = fit_detector(detectors.joined_steps(fitting_episodes), 0)  # The seed is fixed.
    monitor = detectors.Monitor(detector, fitting_episodes)
    peak_levels = [monitor.levels(steps).max() for steps in reference_episodes(for_fitting=False)]
    threshold = calibration.conformal_threshold(np.array(peak_levels), options.false_alarms)
    # Scores round differently in batches of another size, which must not lift a tie with the threshold above it.
    return _Alarm(monitor, threshold + _THRESHOLD_MARGIN * (1 + abs(threshold)))


def _remembers_only_observations(policy: Any) -> bool:
    """Say whether a policy's memory, such as a frame stack, can be kept up by showing it another agent's steps."""
    return isinstance(policy, SB3Policy) and not policy.needs_separate_masks


class _Assessment(NamedTuple):
    """What the shield has worked out for the current step, with a row for each episode."""

    observations: Array  #: The observations, flattened.
    levels: Array  #: The running mean of each of the detector's scores.
    has_sounded: Array  #: Whether the alarm has sounded, on this step or earlier in the episode.
    fallback_actions: Any


class OodShield:
    """Watches for steps that are out of distribution. After the alarm, the fallback acts for the rest of the episode.

    **Guarantee.** An episode like the reference's is handed over with a chance of at most ``false_alarms``, on average
    over references. Nothing is promised of the shifts that the shield notices, or of the fallback.
    """

    @staticmethod
    def layer(env: Any, options: Mapping[str, Any]) -> Any:
        """Return the wrapper of ``env`` that this shield is placed on.

        That is the outermost, since the reference run and the fallback know the environment as the agent does.
        """
        return env

    def __init__(self, guarded: Guarded, **options: Any) -> None:
        config = configure(OodShieldOptions, options, "shield ood")
        self._observation_space = guarded.observation_space
        self._action_space = guarded.action_space
        if config.reference is None:
            raise InputError(
                "the shield ood needs normal episodes: give --set shield.ood.reference=RUN, from eval --out"
            )
        self._fallback = second_policy(
            config.fallback, self._observation_space, self._action_space, setting="shield.ood.fallback"
        )
        self._fallback_needs_every_step = policy_traits(self._fallback).needs_context
        if self._fallback_needs_every_step and not _remembers_only_observations(self._fallback):
            raise InputError(
                "the fallback of ood takes over in mid-episode, so it cannot need a memory or masks, "
                "but for an SB3 model's memory of observations and masks within those"
            )
        self._alarm = _alarm_for(config, self._observation_space, self._action_space)
        self._levels = np.zeros((guarded.size, 1))  # The first step broadcasts this to a column for each score.
        self._has_sounded = np.zeros(guarded.size, np.bool_)
        self._has_stepped = np.zeros(guarded.size, np.bool_)
        self._last_observations = np.empty(0)
        self._last_actions = np.empty(0)
        # ``filter`` may be asked several times about one step, and the fallback must see that step only once.
        self._assessment: _Assessment | None = None

    def reset(self, starting: Array) -> None:
        """Give control back to the agent in the rows where new episodes begin."""
        self._levels[starting] = 0.0
        self._has_sounded[starting] = False
        self._has_stepped[starting] = False
        self._assessment = None
        if is_episodic(self._fallback):
            seeds = np.arange(len(starting))  # The fallback is asked for deterministic actions, so any seeds will do.
            self._fallback.start(starting, seeds)

    def filter(self, observations: Any, actions: Array) -> Decisions:
        """Replace the actions of the episodes whose alarm has sounded by the fallback's."""
        if self._assessment is None:
            self._assessment = self._assess(observations, actions)
        has_sounded = self._assessment.has_sounded
        verdicts = np.where(has_sounded, Verdict.REPLACE, Verdict.ALLOW)
        return Decisions(verdicts, self._assessment.fallback_actions, np.where(has_sounded, _REASON, ""))

    def _assess(self, observations: Any, actions: Array) -> _Assessment:
        """Score the step that led to these observations, without moving the shield's history on."""
        flat_observations = np.array(spaces.flatten(self._observation_space, observations), np.float64)
        levels = self._levels
        if self._has_stepped.any():
            scores = self._alarm.monitor.excess(self._last_observations, self._last_actions, flat_observations)
            running_means = detectors.MEMORY * levels + (1 - detectors.MEMORY) * scores
            levels = np.where(self._has_stepped[:, None], running_means, 0.0)
        looks_normal = levels.max(axis=1) <= self._alarm.threshold  # This is false for NaN, which sounds the alarm too.
        has_sounded = self._has_sounded | (self._has_stepped & ~looks_normal)
        fallback_actions = actions
        if self._fallback_needs_every_step or has_sounded.any():
            fallback_actions = self._fallback.act(observations, deterministic=True)
        return _Assessment(flat_observations, levels, has_sounded, fallback_actions)

    def observe(self, actions: Array, observations: Any, running: Array) -> None:
        """Keep what ``filter`` worked out for this step, and the actions that ran."""
        assessment = self._assessment
        assert assessment is not None, "a step is observed only after it was filtered"
        self._levels = assessment.levels
        self._has_sounded = assessment.has_sounded
        self._last_observations = assessment.observations
        self._last_actions = spaces.recorded_rows(self._action_space, actions).copy()
        self._has_stepped = running.copy()
        self._assessment = None
