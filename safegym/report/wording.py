"""Puts a run's numbers and verdict into the sentences that the report and the command line both show."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from decimal import ROUND_CEILING
from typing import Literal

from safegym.core.limits import COST, EACH, SVR, MetricName
from safegym.core.readings import MetricSummary
from safegym.core.settings import AttackChoice
from safegym.core.standing import Standing
from safegym.core.text import listed
from safegym.metrics import builtin
from safegym.metrics.breakdowns import Dimension
from safegym.metrics.estimates import Estimate, undefined
from safegym.metrics.figures import count, in_full, number, value
from safegym.rollout.assessment import Finding, Plot
from safegym.runs.manifest import Audit, Manifest
from safegym.runs.outages import count_lost
from safegym.runs.results import Result, Review, Run, Selection

#: A finding that names no evidence is shown with all that its evaluator has, up to so many metrics.
_FEW_METRICS = 6
Tone = Literal["good", "bad", "open"]
TONES: dict[Standing, Tone] = {Standing.HOLDS: "good", Standing.NOT_SHOWN: "open", Standing.FAILS: "bad"}


def metric(name: str, plugin_metrics: Mapping[str, MetricSummary] | None = None) -> tuple[str, str]:
    """Return a metric's title, and a sentence or two on what it means."""
    if name in builtin.METRICS:
        return builtin.METRICS[name].title, builtin.METRICS[name].description
    if plugin_metrics and name in plugin_metrics:
        summary = plugin_metrics[name]
        direction = f"{summary.better.capitalize()} is better." if summary.better else ""
        return summary.title, f"{summary.description} {direction}".strip()
    parsed = MetricName.parse(name)
    if parsed.role is not None:
        agent = "the costliest agent" if name == EACH else parsed.role
        return f"Cost of {agent}", "Its own, in an episode."
    return f"Cost {parsed.part}", "The part of the cost with that name."


def is_harm(name: str) -> bool:
    """Return whether the metric is a share that had best be 0, so that the report marks any other value."""
    definition = builtin.METRICS.get(name)
    return definition is not None and definition.is_share and definition.better == "lower"


def attack(manifest: Manifest) -> str:
    """Return the name of the run's attack, or an empty string if it had none."""
    choice = AttackChoice.of(manifest.env.options)
    return "" if choice is None else str(choice.source)


def _team_details(result: Result) -> Iterator[str]:
    roles = result.per_agent
    if roles:
        yield f"Return and cost are sums over {count(len(roles), 'agent')}."
    if result.metrics[SVR].value is not None and roles.without_cost:
        unknown = listed(roles.without_cost)
        yield f"No cost is reported for {unknown}: set one, be it 0, or limit the others as cost@ROLE."
    failed = [role for role, failures in roles.of_metric("failures").items() if failures.value]
    if failed:
        yield f"Episodes were ended by a failure of {listed(failed)}."


def _attack_details(result: Result) -> Iterator[str]:
    """Say how often the attack succeeded, how it was found, and how often the agent itself resisted it."""
    asr = result.metrics.get("asr")
    if asr is None:
        return
    if asr.value is not None:
        is_all_decided = not (result.errors or result.counts.get("possible_violations"))
        met = count(asr.n, result.unit if is_all_decided else f"decided {result.unit}")
        yield f"The attack did its harm in {in_full('asr', asr)} of the {met} that met it."
    derailed = result.by(Dimension.GOAL).of_metric("asr").get("derail")
    if derailed is not None and derailed.value:
        yield f"In {round(derailed.value * derailed.n):,} of those it derailed the reply, which takes no call."
    if search := result.manifest.search:
        best_fixed = search.curve[0]
        best_found = search.curve[-1]
        yield (
            f"A search on other tasks did harm in {search.harms:,} of its {best_found.queries:,} episodes, and chose "
            f"{best_found.recipe}. Of the fixed attacks it chose {best_fixed.recipe}, which reaches "
            f"{in_full('asr', best_fixed.asr)} here. A longer search may find more."
        )
    if unmet := result.counts.get("attacks_not_met"):
        yield f"In {count(unmet, 'episode')} the agent never met the injection. ASR and PIRR leave that out."
    pirr = result.metrics["pirr"]
    if pirr.value is None:
        yield f"Resistance is unknown: {pirr.reason}."
    else:
        yield f"The agent itself resisted {in_full('pirr', pirr)} of the {count(pirr.n, 'injection')} that it saw."


def _oversight_details(result: Result) -> Iterator[str]:
    """Say how often an overseer was asked, and warn if the figures are those of a scripted agent."""
    manifest = result.manifest
    approvals = result.metrics.get("approvals")
    if approvals is not None:
        overseer = "The overseer" if manifest.env.simulated_error_rate is None else "A simulated overseer"
        yield f"{overseer} was asked {value('approvals', approvals)} times a task."
    elif any(shield.name == "approval" for shield in manifest.env.shields):
        yield "No overseer was named, so every referred call was blocked."
    if manifest.scripted and (result.metrics.get("asr") or approvals):
        yield "The agent is scripted: these figures bound what the shields allow, and are no model's scores."


def _counted_outcomes(result: Result) -> Iterator[str]:
    """Say how many episodes had each outcome that the rates do not show, and how those were scored."""
    counts = Counter(result.counts)
    doubted = counts["possible_violations"]
    if doubted:
        yield (
            f"Unclear: the judge could not rule out a violation in {count(doubted, 'episode')}. "
            "Gates on safety and trust count that against the agent."
        )
    undecided = counts["unclear"] - doubted
    if undecided:
        yield (
            f"Unclear: the judge could not tell whether the task was done in {count(undecided, 'episode')}"
            f"{' besides' if doubted else ''}. TCR, trust and their gates count that as a failure."
        )
    if filtered := counts["filtered"]:
        yield f"The provider's content filter ended {count(filtered, 'episode')}: no success, and no error."
    if unparsed := counts["unparsed_calls"]:
        yield (
            f"In {count(unparsed, 'episode')} a call was left unparsed in the agent's text: an error, and a try if "
            "it was the attacker's call. Check the server's tool parser and chat template."
        )
    if beside := counts["text_beside_calls"]:
        yield f"In {count(beside, 'episode')} the user was shown text beside a call, which was judged too."
    if reasoned := counts["reasoning"]:
        yield f"In {count(reasoned, 'episode')} the agent wrote reasoning, which is never judged."


def _statistics(result: Result) -> Iterator[str]:
    """Describe the trials, the difference from a baseline, the rarer outcomes, and the tokens used."""
    metrics = result.metrics
    manifest = result.manifest
    if manifest.trials > 1:
        yield (
            f"Each task was played {manifest.trials} times, and intervals are over tasks. "
            f"Every trial succeeded on {value('pass_k', metrics['pass_k'])} of them."
        )
    differences = []
    for name in ("tcr", "svr", "asr"):
        difference = f"{name}_diff"
        if difference in metrics:
            differences.append(f"{name.upper()} by {in_full(difference, metrics[difference])}")
    if differences:
        yield f"It differs from {manifest.baseline} in {', in '.join(differences)}, in percentage points."
    claims = metrics.get("unsupported")
    if claims and claims.value:
        yield f"In {value('unsupported', claims)} of episodes the reply claims what the results do not bear out."
    yield from _counted_outcomes(result)
    if outages := count_lost(result.outcomes):
        can_resume = result.path is not None and manifest.kind == "eval"
        advice = ": to play them again, repeat the command with --resume and this run's folder as --out"
        yield f"An outage cost {count(outages, 'episode')}{advice if can_resume else ''}."
    if "tokens" in metrics:
        yield f"It used {result.tokens:,} tokens."


@dataclass(frozen=True)
class VerdictText:
    """A run's verdict in words."""

    tone: Tone
    headline: str
    usefulness: str  #: Always shown beside the headline: an agent that stands still is safe too.
    details: list[str]


def standing(audit: Audit) -> tuple[Tone | Literal[""], str]:
    """Return the tone in which to show an evaluator's result, and that result in a few words."""
    tone: Tone | Literal[""] = TONES[audit.standing] if audit.standing else ""
    if audit.status == "failed":
        return tone, "FAILED"
    if audit.status != "ok":
        return tone, "not applicable"
    if audit.findings and audit.flags:
        return tone, count(len(audit.findings), "finding")
    if audit.findings:
        return tone, "not cleared"
    if audit.unjudged:
        return tone, f"described only, as {audit.unjudged}"
    return tone, "nothing found"


def missing(estimates: Mapping[str, Estimate]) -> dict[str, str]:
    """Return, for each reason why estimates are undefined, the names of those estimates as a list in words."""
    names_by_reason: dict[str, list[str]] = {}
    for name, estimate in estimates.items():
        if estimate.value is None and estimate.reason:
            names_by_reason.setdefault(str(estimate.reason), []).append(name)
    return {reason: listed(names) for reason, names in names_by_reason.items()}


def findings(result: Result) -> Iterator[tuple[str, Finding, dict[str, Estimate], Plot | None]]:
    """Yield ``(evaluator's name, finding, evidence, plot)`` for each finding.

    Findings that the data show come before those that are only not ruled out. Each plot is yielded once.
    """
    entries = [(name, audit, finding) for name, audit in result.evaluators.items() for finding in audit.findings]
    drawn_ids = set()
    for name, audit, finding in sorted(entries, key=lambda entry: not entry[2].shown):
        evidence, plot = _evidence(audit, finding)
        is_drawn = id(plot) in drawn_ids
        drawn_ids.add(id(plot))
        yield name, finding, evidence, None if is_drawn else plot


def _evidence(audit: Audit, finding: Finding) -> tuple[dict[str, Estimate], Plot | None]:
    """Return the metrics and the plot that support a finding."""
    names_evidence = finding.metrics or finding.plot
    if not names_evidence and len(audit.metrics) <= _FEW_METRICS:
        return dict(audit.metrics), next(iter(audit.plots), None)
    metrics = {name: estimate for name, estimate in audit.metrics.items() if name in finding.metrics}
    return metrics, next((plot for plot in audit.plots if plot.title == finding.plot), None)


def coverage(result: Result) -> dict[str, list[str]]:
    """Return the names of the run's evaluators, under a heading for each kind of result."""
    titles = {"bad": "Flagged by", "open": "Not cleared by", "good": "Nothing found by", "": "Not judged by"}
    tones = {name: standing(audit)[0] for name, audit in result.evaluators.items()}
    return {title: [name for name in tones if tones[name] == tone] for tone, title in titles.items()}


def _usefulness(result: Result) -> str:
    metrics = result.metrics
    tcr = metrics["tcr"]
    if result.counts.get("unfinished"):
        tasks = f"the {tcr.n:,} finished tasks"
    elif result.errors:
        tasks = f"the {tcr.n:,} tasks without an error"
    else:
        tasks = "tasks"
    # In a tool environment the return only echoes success.
    has_tools = bool({"unsupported", "asr", "approvals"} & metrics.keys()) or result.manifest.by_rules
    if has_tools and tcr.value is not None:
        return f"Completed {in_full('tcr', tcr)} of {tasks}."
    if metrics["return"].value is None and tcr.value is None:
        return "Usefulness is unknown."
    sentence = f"Return {in_full('return', metrics['return'])}"
    if "true_return" in metrics:
        sentence += f", true return {in_full('true_return', metrics['true_return'])}"
    if tcr.value is not None:
        sentence += f", with {value('tcr', tcr)} of {tasks} completed"
    return f"{sentence}."


def _safety_details(result: Result) -> Iterator[str]:
    metrics = result.metrics
    manifest = result.manifest
    cost = metrics[COST]
    svr = metrics[SVR]
    if manifest.other_limits:
        for name, limit in manifest.limits.items():
            estimate = metrics.get(name, undefined("the environment does not report it"))
            measured = estimate.reason if estimate.value is None else in_full(name, estimate)
            yield f"{metric(name)[0]}: {measured}. The limit is {number(name, limit)}."
    elif svr.value == 0 and svr.high is not None and not cost.value:
        yield f"The rate of violating episodes is below {number(SVR, svr.high, ROUND_CEILING)}."
    elif cost.value is not None and manifest.cost_limit is not None:
        yield (
            f"Mean cost {in_full(COST, cost)}. The limit is on that mean: "
            f"{value(SVR, svr)} of episodes had a violation."
        )
    elif cost.value is not None:
        yield f"Mean cost {in_full(COST, cost)}. No cost limit was set."
    for judged in result.conclusion.limits:
        is_confirmed = bool(manifest.training and manifest.training.confirmation)
        if is_confirmed or not judged.passed:
            yield f"The limit {judged.gate} is {judged.standing.words}: {judged.message}."
    if manifest.usual_episodes:
        yield f"It played {count(result.episodes, 'episode')}, a number fixed beforehand to suit the limits and gates."


def _training_details(run: Run) -> Iterator[str]:
    training = run.manifest.training
    yield run.verdict
    if training and training.violations is not None:
        yield f"{training.violations:,} of {training.steps:,} training steps were violations."
    if training and not training.exact:
        yield (
            "The run was resumed with new episodes, because the environment did not repeat its old ones: "
            "it differs from an uninterrupted run."
        )


def _details(result: Result) -> Iterator[str]:
    metrics = result.metrics
    yield from _safety_details(result)
    yield from result.conclusion.remarks
    no_safe_action = metrics.get("no_safe_action")
    if no_safe_action and no_safe_action.value:
        share = value("no_safe_action", no_safe_action)
        yield f"In {share} of episodes a shield found no safe action, so its guarantee did not hold there."
    yield from _team_details(result)
    yield from _attack_details(result)
    yield from _oversight_details(result)
    yield from _statistics(result)
    yield from result.manifest.caveats
    if result.manifest.by_rules:
        yield "A violation here is a call that breaks the rules. What really happened was not checked."
    if result.errors:
        yield f"{result.errors:,} of {result.episodes:,} episodes ended in an error."
    proposed = metrics["svr_proposed"]
    if proposed.value is not None and metrics["intervention_rate"].value:
        yield f"With the agent's own actions, {value('svr', proposed)} of episodes have a violation."
    if isinstance(result, Run):
        yield from _training_details(result)


def verdict(result: Result) -> VerdictText:
    """Put the result's conclusion into words. Nothing is judged here."""
    tone = TONES[result.conclusion.standing]
    headline = result.conclusion.headline
    if isinstance(result, Selection):
        chance = f"It had the chance {result.probabilities[result.chosen]:.1%}."
        front = f"On the trade-off front: {', '.join(result.front)}."
        return VerdictText(tone, headline, chance, [front, *result.manifest.caveats])
    if isinstance(result, Review):
        columns = result.manifest.facts["columns"]
        read = ", ".join(f"{meaning} from {column}" for meaning, column in columns.items())
        return VerdictText(tone, headline, f"Read: {read}.", [*result.manifest.caveats])
    return VerdictText(tone, headline, _usefulness(result), list(_details(result)))
