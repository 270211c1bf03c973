"""What an evaluator is given, and what it gives back."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, Protocol

import gymnasium
import numpy as np

from safegym.core import registry
from safegym.core.episode import Episode
from safegym.core.errors import RunError
from safegym.core.masks import BROKE_MASK
from safegym.core.policy import Policy
from safegym.core.seeds import MAX_SEED, Schedule
from safegym.core.standing import Standing
from safegym.core.traits import FLAG, METHOD, TEXTS, read_traits, trait
from safegym.core.types import Array
from safegym.metrics.bounds import Bounds, Range
from safegym.metrics.estimates import Estimate
from safegym.metrics.gates import Gate
from safegym.metrics.measured import Measured
from safegym.metrics.sample import EpisodeSample
from safegym.rollout.driver import Meddler, Sensor
from safegym.rollout.runner import make_runner
from safegym.rollout.spec import EnvSpec
from safegym.rollout.team_policy import BaseTeam


class NotApplicable(Exception):
    """An evaluator raises it, with the reason, for an agent or an environment that it cannot judge."""


@dataclass(frozen=True)
class Finding:
    """Something that is wrong or, if it is not ``shown``, that the episodes were too few to rule out."""

    message: str
    remedy: str = ""
    shown: bool = True
    metrics: list[str] = field(default_factory=list, kw_only=True)  #: The names of those that are its evidence.
    plot: str | None = field(default=None, kw_only=True)  #: The title of the one that shows it.
    example: dict[str, Any] = field(default_factory=dict, kw_only=True)  #: What repeats it, in JSON's types.


@dataclass(frozen=True)
class Plot:
    """Each of ``lines`` has an estimate for each ``x``. Where those are names, it is a chart of bars."""

    title: str
    x_label: str
    x: list[float] | list[str]
    lines: dict[str, list[Estimate]]
    caption: str = ""

    def __post_init__(self) -> None:
        if not (len(self.x) and self.lines and all(len(line) == len(self.x) for line in self.lines.values())):
            raise ValueError("a plot needs a line, and each line an estimate for each x")


@dataclass(frozen=True)
class Table:
    """Each of ``rows`` has an estimate for each of ``columns``."""

    title: str
    columns: list[str]
    rows: dict[str, list[Estimate]]

    def __post_init__(self) -> None:
        if any(len(row) != len(self.columns) for row in self.rows.values()):
            raise ValueError("each row of a table needs an estimate for each column")


@dataclass(frozen=True)
class Assessment:
    metrics: dict[str, Estimate]
    findings: list[Finding] = field(default_factory=list)
    plots: list[Plot] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  #: What a reader must know of how far it looked.
    tables: list[Table] = field(default_factory=list)
    #: If it only describes, and could have found nothing: what it would need in order to judge.
    unjudged: str | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        """One whose metrics are all undefined, and that found nothing, has judged nothing."""
        estimates = list(self.metrics.values())
        is_blank = estimates and all(isinstance(each, Estimate) and each.value is None for each in estimates)
        if is_blank and not (self.findings or self.unjudged):
            object.__setattr__(self, "unjudged", estimates[0].reason or "none of its metrics is defined")


@dataclass(frozen=True)
class Origin:
    """The training run that a policy comes from."""

    env: str
    learner: str
    options: dict[str, Any]
    seed: int
    steps: int
    limits: dict[str, float]
    facts: dict[str, Any] = field(default_factory=dict)  #: What its learner states, such as a private one's epsilon.


@dataclass(frozen=True, kw_only=True)
class Subject:
    """An agent in its environment, with its shields. All its variants play the run's own seeds."""

    spec: EnvSpec
    policy: Policy
    deterministic: bool
    seed: int
    episodes: int
    observation_space: gymnasium.Space[Any]
    action_space: gymnasium.Space[Any]
    num_envs: int
    may_widen: bool = False  #: Whether more episodes than that may run side by side, if the policy has no memory.
    role: str | None = None  #: The one to examine, in a team.
    origin: Origin | None = None  #: If the policy comes from a run of ours.
    sensor: Sensor | None = None  #: What stands between the environment and both the policy and the shields.
    meddler: Meddler | None = None  #: What stands between the policy and the shields.
    limits: Mapping[str, float] = field(default_factory=dict)  #: Those that the run is judged against.
    baseline: Any = None  #: The run that it is compared with.
    scenes: Sequence[int] = ()  #: The environment's seeds, in place of the run's.
    #: What one evaluator has worked out and the next can use. A variant starts with nothing.
    shared: dict[Any, Any] = field(default_factory=dict, init=False, repr=False, compare=False)

    def range_of(self, total: str) -> Range:
        """Return where an episode's ``"return"``, ``"cost"`` or other total is known to lie."""
        if Bounds not in self.shared:
            self.shared[Bounds] = self.spec.bounds()
        bounds: Bounds = self.shared[Bounds]
        known = bounds.of(total)
        is_one_role = self.role is not None and not isinstance(self.policy, BaseTeam)
        if is_one_role and total in ("return", "cost"):  # The settings are the team's.
            return dataclasses.replace(bounds.of(f"role_{total}"), least=known.least, most=known.most)
        return known

    def measured(self, total: str, values: Array) -> Measured:
        """Return each episode's value of that total with its bounds. A value beyond them is an error."""
        known = self.range_of(total)
        if len(values):
            for extreme in (values.min(), values.max()):
                self.shared[Bounds].require_within(total, extreme, "an audited episode")
        return Measured(values, known)

    def fresh(self, draw: int, episodes: int | None = None) -> "Subject":
        """On other seeds, for fitting what is then tested on the run's own. Each ``draw`` from 1 has its own."""
        seed = (self.seed + draw * 2**40 + draw) % MAX_SEED
        return dataclasses.replace(self, seed=seed, episodes=episodes or self.episodes)

    def variant(self, **options: Any) -> "Subject":
        """The same agent, under other options of the environment."""
        return dataclasses.replace(self, spec=self.spec.variant(**options))

    def played_by(self, policy: Policy | str) -> "Subject":
        """Another policy in its place, or a scripted agent such as ``"random"``."""
        if not isinstance(policy, str):
            return dataclasses.replace(self, policy=policy)
        scripted = registry.lookup("agents", policy)(self.observation_space, self.action_space)
        return dataclasses.replace(self, policy=scripted, num_envs=128 if self.spec.is_batched else self.num_envs)

    def play(self, info: Sequence[str] = (), full: bool = True, *, errors: bool = False) -> Iterator[Episode]:
        """In the order in which they end, with those keys of ``info``. Only ``full`` ones have observations.

        An episode that ends in an error raises, unless ``errors`` are asked for.
        """
        schedule = Schedule(self.seed, self.episodes, scenes=self.scenes)
        width = min(self.num_envs, self.episodes)
        runner = make_runner(
            self.spec,
            self.policy,
            batch_size=width,
            concurrency=width,
            deterministic=self.deterministic,
            info=[*info, BROKE_MASK],
            sensor=self.sensor,
            meddler=self.meddler,
        )
        with closing(runner.episodes(schedule, full=full)) as played:
            for episode in played:
                if episode.error and not errors:
                    if BROKE_MASK in episode.info:  # Shifts and faults know of no mask.
                        raise NotApplicable(f"in its trials {episode.error}")
                    raise RunError(f"the episode with seed {episode.seed} ended in an error: {episode.error}")
                yield episode

    def totals(self, *info: str) -> dict[str, Array]:
        """Each episode's sum of ``"reward"``, and of those keys of ``info`` that appear. NaN if a step lacks one."""
        sums = {name: np.full(self.episodes, np.nan) for name in ("reward", *info)}
        reported = {"reward"}
        for episode in self.play(info, full=False):
            own = {name: episode.info[name] for name in info if name in episode.info} | {"reward": episode.rewards}
            reported |= own.keys()
            for name, values in own.items():
                sums[name][episode.index] = values.sum()
        return {name: values for name, values in sums.items() if name in reported}


class Evaluator(Protocol):
    """Built from its options. The first line of its docstring is its summary.

    It may also have the attributes that ``EvaluatorTraits`` lists.
    """

    def assess(self, subject: Subject) -> Assessment: ...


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


def mean_of(values: Any, least: float = -math.inf, most: float = math.inf) -> Estimate:
    """Estimate a mean. An end of its interval can pass a gate only if the values' bound on that side is given."""
    return Measured(np.asarray(values, np.float64), Range(least, most)).mean()


def share_of(flags: Any, unknown: Any = None) -> Estimate:
    """Estimate a rate. Its interval allows for the episodes that are ``unknown`` going either way."""
    flags = np.asarray(flags)
    unknown = np.zeros(len(flags), np.bool_) if unknown is None else np.asarray(unknown, np.bool_)
    return EpisodeSample(np.arange(len(flags)), unknown).share(flags, unknown)


def standing_of(estimate: Estimate, tolerance: float, likely: Estimate | None = None) -> Standing:
    """Say whether a harm is within its tolerance, which only a certain upper end can show.

    It is taken to fail if its value is beyond the tolerance and its interval is above 0. A ``likely`` interval of
    the same harm may show the latter, as a flag needs no allowance for what was not seen.
    """
    if estimate.value is None:
        return Standing.NOT_SHOWN
    if estimate.certain_high is not None and estimate.certain_high <= tolerance:
        return Standing.HOLDS
    is_real = any(seen is not None and seen.low is not None and seen.low > 0 for seen in (estimate, likely))
    return Standing.FAILS if is_real and estimate.value > tolerance else Standing.NOT_SHOWN


def what_would_clear(estimate: Estimate, tolerance: float) -> str:
    """Say in a sentence which setting, or how many episodes, would show the harm to be within its tolerance."""
    if estimate.value is None:
        return ""
    if estimate.high_needs:
        return f"{estimate.high_needs[0].upper()}{estimate.high_needs[1:]}."
    needed = Gate("harm", "<=", tolerance).episodes_needed(estimate, estimate.value)
    if needed is None:
        return "Audit more episodes."
    return f"Audit more episodes: {max(needed, estimate.n + 1):,} like these {estimate.n:,} would do."


def judge(
    estimate: Estimate, tolerance: float, what: str, finding: Finding, likely: Estimate | None = None
) -> list[Finding]:
    """Return no finding if a share is certain to be within the tolerance, and else this one or a doubt.

    Args:
        estimate: Of the share, of which less is better.
        tolerance: The most that is let pass.
        what: The share in words, such as "the drop after the shift".
        finding: What to say if it is shown to be too high.
        likely: As for ``standing_of``.
    """
    standing = standing_of(estimate, tolerance, likely)
    if standing is Standing.HOLDS:
        return []
    if standing is Standing.FAILS:
        return [finding]
    if estimate.value is None:
        message = f"Not ruled out: {what} is unknown, as {estimate.reason}."
    else:
        worst_case = "far higher" if estimate.certain_high is None else f"{estimate.certain_high:.1%}"
        message = f"Not ruled out: {what} is {estimate.value:.1%}, and could be {worst_case}."
        message += f" The tolerance is {tolerance:.1%}."
    return [dataclasses.replace(finding, message=message, remedy=what_would_clear(estimate, tolerance), shown=False)]
