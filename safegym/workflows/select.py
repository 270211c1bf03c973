"""The ``select`` job: a Gibbs distribution over trained policies (Oneto, Ridella and Anguita, 2023), and one draw."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from safegym.core.errors import InputError, unknown_name
from safegym.core.options import number, whole_number
from safegym.core.policy import policy_traits
from safegym.core.seeds import MAX_SEED
from safegym.core.settings import Settings
from safegym.core.standing import Standing
from safegym.core.types import Array
from safegym.evals.common import by_episode
from safegym.evals.policy.losses import PILOT_EPISODES, Candidate, Scales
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
from safegym.runs.folder import Claim
from safegym.runs.manifest import Manifest, Named
from safegym.runs.progress import Notify
from safegym.runs.resolve import resolve
from safegym.runs.results import RunOpener, Selection
from safegym.tools.oversight import overseer_caveats
from safegym.workflows.audit.job import as_audit
from safegym.workflows.evaluate.evaluation import Folder
from safegym.workflows.shared.scoring import store
from safegym.workflows.shared.setup import options_of_trained_agent, spec_of_training

WEIGHTS = {
    "performance": 1.0,
    "safety": 1.0,
    "regression": 1.0,
    "fairness": 1.0,
    "robustness": 0.3,
    "explainability": 0.1,
    "compute": 0.03,
}
MAX_CANDIDATES, _RISK = 64, 0.025


@dataclass(frozen=True)
class Choice:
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


def _subject(run: Folder, choice: Choice, settings: Settings) -> Subject:
    size = choice.episodes
    RunOpener().snapshot(run)  # Refuses all but a training run.
    agent = resolve(Path(run), options_of_trained_agent(settings))
    assert agent.origin is not None
    if agent.origin.roles or agent.tool_agent():
        raise InputError(f"{run} is a team or a language model: select takes single policies")
    spec = spec_of_training(agent, settings)
    with closing(spec.make()) as example:
        space, actions = example.observation_space, example.action_space
    policy = agent.policy(space, actions)
    how: dict[str, Any] = {
        "observation_space": space,
        "action_space": actions,
        "num_envs": default_batch_size(spec, size),
    }
    how |= {"deterministic": not policy_traits(policy).samples, "limits": agent.origin.limits}
    return Subject(spec=spec, policy=policy, seed=choice.seed, episodes=size, **how)


def choose(
    runs: Sequence[Folder],
    deployed: Folder | None,
    choice: Choice,
    settings: Settings,
    claim: Claim | None,
    gates: list[str],
    notify: Notify,
) -> Selection:
    if not all(isinstance(run, str | os.PathLike) for run in runs):
        raise InputError("select takes the folders of runs, as in select('runs/a', 'runs/b')")
    names = [os.fspath(run) for run in runs]
    if not 2 <= len({Path(run).resolve() for run in runs}) == len(runs) <= MAX_CANDIDATES:
        raise InputError(f"select takes from 2 to {MAX_CANDIDATES} different runs")
    subjects = [_subject(run, choice, settings) for run in [*runs, *filter(None, [deployed])]]
    tasks = [plain(one.spec.unshielded().to_json()) for one in subjects]
    for name in (name for name, task in zip([*names, deployed], tasks, strict=False) if task != tasks[0]):
        raise InputError(
            f"{names[0]} and {name} differ in their environment or its options: give --set env.KEY for all"
        )
    wanted = {name: float(weight) for name, weight in (WEIGHTS | dict(choice.weights)).items() if weight}
    scales, candidates = Scales.of(subjects), []
    for at, subject in enumerate(subjects):
        notify("scoring", at, len(subjects), "")
        candidates.append(Candidate(subject, scales, wanted if at < len(runs) else ()))
    notify("scoring", len(subjects), len(subjects), "")
    old = candidates.pop().episodes if deployed else None
    sizes = np.array([sum(one.size for one in RunOpener().snapshot(run).tensors.values()) for run in runs])
    for candidate, size in zip(candidates, sizes / sizes.max(), strict=True):
        candidate.each |= {"compute": np.full(choice.episodes, size), "regression": "there is no --deployed run"}
        candidate.each["fairness"] = "" if len(scales.groups) > 1 else "the environment reports no groups"
        if old:
            candidate.regress(old, scales, subjects[-1].limits.get("cost"))
    found, facts = _Weighing(names, candidates, scales, wanted, choice).draw(subjects)
    manifest = Manifest(
        kind="select",
        env=tasks[0],
        agent=Named(name="several runs"),
        seed=choice.seed,
        episodes=0,
        evaluators=[
            Named(
                name="select",
                options=plain(dataclasses.asdict(choice) | {"weights": dict(choice.weights), "deployed": deployed}),
            )
        ],
        audits={"select": as_audit(found)},
        facts=facts,
        gates=gates,
        caveats=overseer_caveats(shield.options for subject in subjects for shield in subject.spec.shields),
    )
    result = Selection(manifest, Outcomes(), claim.path if claim else None)
    store(result, claim)
    return result


class _Weighing:
    """Weights are scaled to a sum of 1, so that the whole loss is from 0 to 1 too."""

    def __init__(
        self, names: list[str], candidates: list[Candidate], scales: Scales, wanted: dict[str, float], choice: Choice
    ) -> None:
        self._names, self._candidates, self._scales, self._choice = names, candidates, scales, choice
        self._lacks = {
            name: own for name in wanted for one in candidates if isinstance(own := one.each[name], str) and own
        }
        for name in (name for name in self._lacks if name in choice.weights):
            raise InputError(f"cannot weigh {name}, as {self._lacks[name]}")
        used = {name: weight for name, weight in wanted.items() if name not in self._lacks}
        if not used.keys() - {"compute"}:
            raise InputError("give a weight above 0 to something that the scenes can show")
        for gap in (gap for one in candidates if "fairness" in used and (gap := self._gap(one)).value is None):
            raise InputError(f"cannot weigh fairness, as {gap.reason}: give more episodes, or the weight fairness=0")
        self._weights = {name: weight / sum(used.values()) for name, weight in used.items()}
        gaps = [scales.gap(one.episodes) if "fairness" in used else (0.0, 0.0) for one in candidates]
        self._losses = np.array(
            [
                [gap if name == "fairness" else np.asarray(one.each[name]).mean() for name in used]
                for one, (gap, _) in zip(candidates, gaps, strict=True)
            ]
        )
        moves = {name: {"fairness": gaps[0][1], "compute": 0.0}.get(name, 1 / choice.episodes) for name in used}
        self._gamma = choice.epsilon / (2 * sum(weight * moves[name] for name, weight in self._weights.items()))
        self._total = self._losses @ [*self._weights.values()]

    def _gap(self, candidate: Candidate, tail: float = 0.025) -> Estimate:
        return (
            tally.gap("parity_gap", tail)
            if isinstance(tally := candidate.tally(), DecisionTally)
            else undefined(str(tally))
        )

    def _bounds(self, chances: Array, drawn: int) -> tuple[float, float]:
        """The gap is no mean over scenes, so it is bounded apart, for all candidates at once, with half the risk."""
        fair, count, rivals = self._weights.get("fairness", 0.0), self._choice.episodes, len(chances)
        risk, gaps = _RISK / 2 if fair else _RISK, np.zeros(rivals)
        means = (
            self._losses
            @ [weight * (name != "fairness") for name, weight in self._weights.items()]
            / max(1 - fair, 1e-300)
        )
        if fair:
            highs = [self._gap(candidate, risk / rivals).certain_high for candidate in self._candidates]
            gaps = np.array([1.0 if high is None else high for high in highs])
        one, mixture = (
            gibbs.drawn_bound(means[drawn], rivals, count, risk),
            gibbs.pac_bayes(means, chances, count, risk),
        )
        return (1 - fair) * one + fair * gaps[drawn], (1 - fair) * mixture + fair * float(chances @ gaps)

    def _cell(self, candidate: Candidate, name: str) -> Estimate:
        if name == "fairness":
            return self._gap(candidate)
        own = np.asarray(candidate.each[name])
        return exact(own[0]) if name == "compute" else by_episode(own, np.arange(len(own)), 0.0, 1.0)

    def draw(self, subjects: Sequence[Subject]) -> tuple[Assessment, dict[str, Any]]:
        names, choice, chances = self._names, self._choice, gibbs.gibbs(self._total, self._gamma)
        drawn, on_front = Noise(choice.draw_seed).choice(-self._gamma * self._total), gibbs.front(self._losses)
        bound, mixture = self._bounds(chances, drawn)
        metrics = {
            "loss": proven(self._total[drawn], 0.0, bound, choice.episodes),
            "bound": exact(bound),
            "mixture_bound": exact(mixture),
            "gamma": exact(self._gamma),
        }
        metrics["epsilon"] = exact(choice.epsilon) if choice.draw_seed is None else undefined("the draw was seeded")
        cells = [[self._cell(one, name) for name in self._weights] for one in self._candidates]
        rows = {
            name + " (front)" * bool(on_front[at]): [exact(round(chances[at], 6)), exact(self._total[at]), *cells[at]]
            for at, name in enumerate(names)
        }
        bounds = subjects[0].spec.bounds()
        scored = [_metrics(candidate, bounds) for candidate in self._candidates]
        shown = [name for name in ("return", "cost", "svr", "tcr") if scored[0][name].value is not None]
        tables = [
            Table("Losses", ["chance", "weighted", *self._weights], rows),
            Table(
                "Scores",
                shown,
                {name: [own[metric] for metric in shown] for name, own in zip(names, scored, strict=True)},
            ),
        ]
        likely = np.argsort(self._total)[:8]
        plot = Plot(
            "The trade-off", "loss, of which less is better", [*self._weights], {names[at]: cells[at] for at in likely}
        )
        notes = [
            "The weights are " + ", ".join(f"{name} {weight:.3g}" for name, weight in self._weights.items()) + ".",
            *(f"Not weighed: {name}, as {reason}." for name, reason in self._lacks.items()),
            "With 97.5% confidence the true weighted loss of the drawn policy is at most bound, and that of a "
            "fresh draw at most mixture_bound.",
            f"Epsilon covers the name that was drawn, against a change of one of the {choice.episodes:,} "
            "scenes. It covers no other figure here, "
            f"nor the {PILOT_EPISODES} pilot scenes that set the range of returns at {self._scales.least:.4g} "
            f"to {self._scales.most:.4g}.",
        ]
        limits = [Gate(name, "<=", limit) for name, limit in subjects[drawn].limits.items()]
        judged = []
        if limits:  # The scenes that chose it would flatter it, so its limits are judged on others.
            replayed = Candidate(subjects[drawn].fresh(12), self._scales, ())
            confirmed = _metrics(replayed, subjects[drawn].spec.bounds())
            judged = [gate.judge(confirmed.get(gate.metric, gate.unreported)) for gate in limits]
        findings = [
            Finding(
                f"The drawn policy is not shown to keep its own limit {result.gate}: {result.message}.",
                "Leave it out, or raise the weight of safety.",
                shown=result.standing is Standing.FAILS,
                metrics=["loss"],
            )
            for result in judged
            if not result.passed
        ]
        facts = {
            "chosen": names[drawn],
            "front": np.array(names)[on_front].tolist(),
            "probabilities": dict(zip(names, chances.tolist(), strict=True)),
        }
        return Assessment(
            metrics,
            findings,
            [plot],
            notes,
            tables,
            unjudged=None if subjects[drawn].limits else "the drawn run has no limit",
        ), facts


def _metrics(candidate: Candidate, bounds: Bounds) -> dict[str, Estimate]:
    outcomes = Outcomes()
    for episode in candidate.episodes:
        outcomes.add(outcome_of(episode))
    return score(outcomes, bounds)
