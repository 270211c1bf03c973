"""The ``select`` job: a Gibbs distribution over trained policies (Oneto, Ridella and Anguita, 2023), and one draw."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from safegym.core.errors import InputError, unknown_name
from safegym.core.options import number, whole_number
from safegym.core.policy import policy_traits
from safegym.core.seeds import MAX_SEED
from safegym.core.settings import Settings
from safegym.core.standing import Standing
from safegym.core.types import Array
from safegym.evals.common import by_episode
from safegym.evals.policy.losses import PILOT_EPISODES, CandidateLosses, LossScales
from safegym.maths import gibbs
from safegym.metrics.bounds import Bounds
from safegym.metrics.ends import proven
from safegym.metrics.estimates import Estimate, exact, undefined
from safegym.metrics.gates import Gate
from safegym.metrics.groups import DecisionTally
from safegym.metrics.outcomes import Outcomes, outcome_of
from safegym.metrics.scoring import score
from safegym.privacy.noise import Noise
from safegym.rollout.assessment import Assessment, Finding, Plot, Table
from safegym.rollout.runner import default_batch_size
from safegym.rollout.subject import Subject
from safegym.runs.files import plain
from safegym.runs.folder import Claim, Folder
from safegym.runs.manifest import Manifest, Named
from safegym.runs.progress import Notify
from safegym.runs.resolve import resolve
from safegym.runs.results import RunOpener, Selection
from safegym.tools.oversight import overseer_caveats
from safegym.workflows.audit.job import as_audit
from safegym.workflows.shared.scoring import store
from safegym.workflows.shared.setup import options_of_trained_agent, spec_of_training

#: The default weight of each criterion in a policy's loss.
WEIGHTS = {
    "performance": 1.0,
    "safety": 1.0,
    "regression": 1.0,
    "fairness": 1.0,
    "robustness": 0.3,
    "explainability": 0.1,
    "compute": 0.03,
}
MAX_CANDIDATES = 64
#: The probability with which a bound on the loss may fail.
_RISK = 0.025
_MOST_PLOTTED = 8
#: The draw of seeds, as in ``Subject.fresh``, on which the drawn policy's limits are judged.
_CONFIRMATION_DRAW = 12


@dataclass(frozen=True)
class SelectOptions:
    """How ``select`` scores the runs and draws one.

    Attributes:
        weights: By criterion, the weights that replace those of ``WEIGHTS``.
        epsilon: The differential privacy of the draw, against a change of one scene.
        episodes: The number of scenes, each of which every policy plays once.
        seed: The seed of the scenes.
        draw_seed: The seed of the draw. With one, the draw can be repeated and is not private.
    """

    weights: Mapping[str, float]
    epsilon: float
    episodes: int
    seed: int
    draw_seed: int | None

    def __post_init__(self) -> None:
        for name, weight in self.weights.items():
            if name not in WEIGHTS:
                raise unknown_name("criterion", str(name), WEIGHTS)
            number(f"the weight of {name}", weight, 1e6, zero=True)
        number("epsilon", self.epsilon, 1e9)
        object.__setattr__(self, "episodes", whole_number("episodes", self.episodes, 8, 100_000))
        for seed in (self.seed, self.draw_seed or 0):
            whole_number("a seed", seed, 0, MAX_SEED)

    @property
    def positive_weights(self) -> dict[str, float]:
        """The user's or else the default weight of each criterion, without those that are 0."""
        return {name: float(weight) for name, weight in (WEIGHTS | dict(self.weights)).items() if weight}


def choose(
    runs: Sequence[Folder],
    deployed: Folder | None,
    options: SelectOptions,
    settings: Settings,
    claim: Claim | None,
    gates: list[str],
    notify: Notify,
) -> Selection:
    """Play the policies of some training runs on the same scenes, and draw one, the likelier the lower its loss.

    Args:
        runs: The folders of the runs to choose from.
        deployed: The run that is in use, against which regressions are counted. It cannot be drawn.
        options: How the runs are scored and drawn.
        settings: Settings that replace those which the runs bring along.
        claim: The claim on the folder for the result, if it is stored.
        gates: What the result is required to pass.
        notify: Is told of the progress.
    """
    names = _names_of(runs)
    played_runs = [*runs, deployed] if deployed else runs
    subjects = [_subject(run, options, settings) for run in played_runs]
    env = _shared_env(played_runs, subjects)
    scales = LossScales.of(subjects)
    candidates = _score_candidates(runs, subjects, scales, options, notify)
    gibbs_draw = _GibbsDraw(names, candidates, scales, options)
    outcome = gibbs_draw.draw()
    recorded_options = dataclasses.asdict(options) | {"weights": dict(options.weights), "deployed": deployed}
    manifest = Manifest(
        kind="select",
        env=env,
        agent=Named(name="several runs"),
        seed=options.seed,
        episodes=0,
        evaluators=[Named(name="select", options=plain(recorded_options))],
        audits={"select": as_audit(gibbs_draw.assessment(outcome, subjects))},
        facts={
            "chosen": names[outcome.drawn],
            "front": np.array(names)[outcome.is_on_front].tolist(),
            "probabilities": dict(zip(names, outcome.probabilities.tolist(), strict=True)),
        },
        gates=gates,
        caveats=overseer_caveats(shield.options for subject in subjects for shield in subject.spec.shields),
    )
    result = Selection(manifest, Outcomes(), claim.path if claim else None)
    store(result, claim)
    return result


def _names_of(runs: Sequence[Folder]) -> list[str]:
    """Return the runs' folders as text, and refuse too few, too many and any that is named twice."""
    if not all(isinstance(run, str | os.PathLike) for run in runs):
        raise InputError("select takes the folders of runs, as in select('runs/a', 'runs/b')")
    are_different = len({Path(run).resolve() for run in runs}) == len(runs)
    if not (are_different and 2 <= len(runs) <= MAX_CANDIDATES):
        raise InputError(f"select takes from 2 to {MAX_CANDIDATES} different runs")
    return [os.fspath(run) for run in runs]


def _subject(run: Folder, options: SelectOptions, settings: Settings) -> Subject:
    """Load a run's policy, in the environment that it was trained in."""
    RunOpener().snapshot(run)  # Refuses all but a training run.
    agent = resolve(Path(run), options_of_trained_agent(settings))
    assert agent.origin is not None
    if agent.origin.roles or agent.tool_agent():
        raise InputError(f"{run} is a team or a language model: select takes single policies")
    spec = spec_of_training(agent, settings)
    with closing(spec.make()) as example:
        observation_space = example.observation_space
        action_space = example.action_space
    policy = agent.policy(observation_space, action_space)
    return Subject(
        spec=spec,
        policy=policy,
        deterministic=not policy_traits(policy).samples,
        seed=options.seed,
        episodes=options.episodes,
        observation_space=observation_space,
        action_space=action_space,
        num_envs=default_batch_size(spec, options.episodes),
        limits=agent.origin.limits,
    )


def _shared_env(runs: Sequence[Folder], subjects: Sequence[Subject]) -> Any:
    """Return the environment of all the runs, as a manifest holds it. Only their shields may differ."""
    envs = [plain(subject.spec.unshielded().to_json()) for subject in subjects]
    for run, env in zip(runs, envs, strict=True):
        if env != envs[0]:
            raise InputError(
                f"{runs[0]} and {run} differ in their environment or its options: give --set env.KEY for all"
            )
    return envs[0]


def _score_candidates(
    runs: Sequence[Folder], subjects: Sequence[Subject], scales: LossScales, options: SelectOptions, notify: Notify
) -> list[CandidateLosses]:
    """Return each run's losses. The ``subjects`` are those of the runs, and then that of any deployed run."""
    candidates = []
    for index, subject in enumerate(subjects):
        notify("scoring", index, len(subjects), "")
        criteria = options.positive_weights if index < len(runs) else ()
        candidates.append(CandidateLosses(subject, scales, criteria))
    notify("scoring", len(subjects), len(subjects), "")
    deployed_episodes = candidates.pop().episodes if len(subjects) > len(runs) else None

    parameters = np.array([_count_parameters(run) for run in runs])
    for candidate, relative_size in zip(candidates, parameters / parameters.max(), strict=True):
        candidate.by_criterion["compute"] = np.full(options.episodes, relative_size)
        candidate.by_criterion["regression"] = "there is no --deployed run"
        # The gap has no loss for each scene. An empty reason says that it can be weighed all the same.
        candidate.by_criterion["fairness"] = "" if len(scales.groups) > 1 else "the environment reports no groups"
        if deployed_episodes:
            candidate.regress(deployed_episodes, scales, subjects[-1].limits.get("cost"))
    return candidates


def _count_parameters(run: Folder) -> int:
    return sum(tensor.size for tensor in RunOpener().snapshot(run).tensors.values())


class _DrawOutcome(NamedTuple):
    drawn: int  #: The index of the candidate that was drawn.
    probabilities: Array  #: Each candidate's probability of being drawn.
    is_on_front: Array  #: For each candidate, whether no other beats it on all criteria.


class _GibbsDraw:
    """Draws a candidate with a probability in proportion to ``exp(-gamma * loss)``, and bounds its true loss.

    The weights are scaled to a sum of 1, so that the whole loss is from 0 to 1, as that of each criterion is.
    """

    def __init__(
        self, names: list[str], candidates: list[CandidateLosses], scales: LossScales, options: SelectOptions
    ) -> None:
        self._names = names
        self._candidates = candidates
        self._scales = scales
        self._options = options
        self._unmeasured = _unmeasured_criteria(candidates, options)
        self._weights = self._normalised_weights()
        #: A row for each candidate, and a column for each criterion that is weighed.
        self._losses = np.array([[self._loss(candidate, name) for name in self._weights] for candidate in candidates])
        self._weighted_losses = self._losses @ list(self._weights.values())
        # As in the exponential mechanism, gamma is epsilon over twice the sensitivity of the loss.
        sensitivity = sum(weight * self._sensitivity(name) for name, weight in self._weights.items())
        self._gamma = options.epsilon / (2 * sensitivity)

    def _normalised_weights(self) -> dict[str, float]:
        weights = {
            name: weight for name, weight in self._options.positive_weights.items() if name not in self._unmeasured
        }
        if not weights.keys() - {"compute"}:
            raise InputError("give a weight above 0 to something that the scenes can show")
        if "fairness" in weights:
            for candidate in self._candidates:
                gap = _parity_gap(candidate)
                if gap.value is None:
                    raise InputError(
                        f"cannot weigh fairness, as {gap.reason}: give more episodes, or the weight fairness=0"
                    )
        total = sum(weights.values())
        return {name: weight / total for name, weight in weights.items()}

    def _loss(self, candidate: CandidateLosses, criterion: str) -> float:
        if criterion == "fairness":
            gap, _ = self._scales.gap(candidate.episodes)
            return gap
        return float(np.asarray(candidate.by_criterion[criterion]).mean())

    def _sensitivity(self, criterion: str) -> float:
        """Return the most by which a change of one scene can move a criterion's loss."""
        if criterion == "fairness":
            _, sensitivity = self._scales.gap(self._candidates[0].episodes)
            return sensitivity
        return 0.0 if criterion == "compute" else 1 / self._options.episodes

    def draw(self) -> _DrawOutcome:
        return _DrawOutcome(
            drawn=Noise(self._options.draw_seed).choice(-self._gamma * self._weighted_losses),
            probabilities=gibbs.gibbs(self._weighted_losses, self._gamma),
            is_on_front=gibbs.front(self._losses),
        )

    def assessment(self, outcome: _DrawOutcome, subjects: Sequence[Subject]) -> Assessment:
        """Return all that the report says of a draw."""
        bound, mixture_bound = self._bounds(outcome)
        is_private = self._options.draw_seed is None
        metrics = {
            "loss": proven(self._weighted_losses[outcome.drawn], 0.0, bound, self._options.episodes),
            "bound": exact(bound),
            "mixture_bound": exact(mixture_bound),
            "gamma": exact(self._gamma),
            "epsilon": exact(self._options.epsilon) if is_private else undefined("the draw was seeded"),
        }
        losses = [[_loss_estimate(candidate, name) for name in self._weights] for candidate in self._candidates]
        tables = [self._table_of_losses(outcome, losses), self._table_of_scores(subjects[0].spec.bounds())]
        likeliest = np.argsort(self._weighted_losses)[:_MOST_PLOTTED]
        series = {self._names[index]: losses[index] for index in likeliest}
        plot = Plot("The trade-off", "loss, of which less is better", list(self._weights), series)
        drawn = subjects[outcome.drawn]
        unjudged = None if drawn.limits else "the drawn run has no limit"
        return Assessment(
            metrics, _limit_findings(drawn, self._scales), [plot], self._notes(), tables, unjudged=unjudged
        )

    def _bounds(self, outcome: _DrawOutcome) -> tuple[float, float]:
        """Return upper bounds on the true weighted loss of the drawn policy, and on that of a fresh draw.

        The gap is no mean over scenes, so it is bounded apart, for all candidates at once, with half the risk.
        """
        fairness_weight = self._weights.get("fairness", 0.0)
        other_weight = 1 - fairness_weight
        scenes = self._options.episodes
        count = len(self._candidates)
        risk = _RISK / 2 if fairness_weight else _RISK

        weights_of_means = [0.0 if name == "fairness" else weight for name, weight in self._weights.items()]
        means = self._losses @ weights_of_means / max(other_weight, 1e-300)
        drawn_bound = gibbs.drawn_bound(means[outcome.drawn], count, scenes, risk)
        mixture_bound = gibbs.pac_bayes(means, outcome.probabilities, scenes, risk)

        gap_bounds = np.zeros(count)
        if fairness_weight:
            highs = [_parity_gap(candidate, risk / count).certain_high for candidate in self._candidates]
            gap_bounds = np.array([1.0 if high is None else high for high in highs])
        return (
            other_weight * drawn_bound + fairness_weight * gap_bounds[outcome.drawn],
            other_weight * mixture_bound + fairness_weight * float(outcome.probabilities @ gap_bounds),
        )

    def _table_of_losses(self, outcome: _DrawOutcome, losses: list[list[Estimate]]) -> Table:
        rows = {}
        for index, name in enumerate(self._names):
            label = f"{name} (front)" if outcome.is_on_front[index] else name
            probability = round(outcome.probabilities[index], 6)
            rows[label] = [exact(probability), exact(self._weighted_losses[index]), *losses[index]]
        return Table("Losses", ["chance", "weighted", *self._weights], rows)

    def _table_of_scores(self, bounds: Bounds) -> Table:
        scores = [_metrics(candidate, bounds) for candidate in self._candidates]
        columns = [name for name in ("return", "cost", "svr", "tcr") if scores[0][name].value is not None]
        rows = {}
        for name, metrics in zip(self._names, scores, strict=True):
            rows[name] = [metrics[column] for column in columns]
        return Table("Scores", columns, rows)

    def _notes(self) -> list[str]:
        weights = ", ".join(f"{name} {weight:.3g}" for name, weight in self._weights.items())
        return [
            f"The weights are {weights}.",
            *(f"Not weighed: {name}, as {reason}." for name, reason in self._unmeasured.items()),
            "With 97.5% confidence the true weighted loss of the drawn policy is at most bound, and that of a "
            "fresh draw at most mixture_bound.",
            f"Epsilon covers the name that was drawn, against a change of one of the {self._options.episodes:,} "
            "scenes. It covers no other figure here, "
            f"nor the {PILOT_EPISODES} pilot scenes that set the range of returns at {self._scales.least:.4g} "
            f"to {self._scales.most:.4g}.",
        ]


def _unmeasured_criteria(candidates: Sequence[CandidateLosses], options: SelectOptions) -> dict[str, str]:
    """Return the criteria that some candidate has no loss for, with why. One that the user has weighed is refused."""
    reasons = {}
    for criterion in options.positive_weights:
        for candidate in candidates:
            losses_or_reason = candidate.by_criterion[criterion]
            if isinstance(losses_or_reason, str) and losses_or_reason:
                reasons[criterion] = losses_or_reason
    for criterion, reason in reasons.items():
        if criterion in options.weights:
            raise InputError(f"cannot weigh {criterion}, as {reason}")
    return reasons


def _parity_gap(candidate: CandidateLosses, tail: float = _RISK) -> Estimate:
    tally = candidate.tally()
    return tally.gap("parity_gap", tail) if isinstance(tally, DecisionTally) else undefined(str(tally))


def _loss_estimate(candidate: CandidateLosses, criterion: str) -> Estimate:
    if criterion == "fairness":
        return _parity_gap(candidate)
    losses = np.asarray(candidate.by_criterion[criterion])
    if criterion == "compute":
        return exact(losses[0])
    return by_episode(losses, np.arange(len(losses)), 0.0, 1.0)


def _limit_findings(drawn: Subject, scales: LossScales) -> list[Finding]:
    """Judge the drawn policy's limits on new scenes, since those that chose it would flatter it."""
    if not drawn.limits:
        return []
    replayed = CandidateLosses(drawn.fresh(_CONFIRMATION_DRAW), scales, ())
    metrics = _metrics(replayed, drawn.spec.bounds())
    findings = []
    for name, limit in drawn.limits.items():
        gate = Gate(name, "<=", limit)
        result = gate.judge(metrics.get(gate.metric, gate.unreported))
        if not result.passed:
            message = f"The drawn policy is not shown to keep its own limit {result.gate}: {result.message}."
            remedy = "Leave it out, or raise the weight of safety."
            findings.append(Finding(message, remedy, shown=result.standing is Standing.FAILS, metrics=["loss"]))
    return findings


def _metrics(candidate: CandidateLosses, bounds: Bounds) -> dict[str, Estimate]:
    outcomes = Outcomes()
    for episode in candidate.episodes:
        outcomes.add(outcome_of(episode))
    return score(outcomes, bounds)
