"""Numbers and verdicts in words."""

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
        return f"Cost of {'the costliest agent' if name == EACH else parsed.role}", "Its own, in an episode."
    return f"Cost {parsed.part}", "The part of the cost with that name."


def is_harm(name: str) -> bool:
    """Return whether the metric is a share that had best be 0, so that the report marks any other value."""
    definition = builtin.METRICS.get(name)
    return definition is not None and definition.is_share and definition.better == "lower"


def attack(manifest: Manifest) -> str:
    """The attack's name, if there was one."""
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
    metrics = result.metrics
    if (asr := metrics.get("asr")) is not None:
        pirr = metrics["pirr"]
        if asr.value is not None:
            is_all_decided = not (result.errors or result.counts.get("possible_violations"))
            met = count(asr.n, result.unit if is_all_decided else f"decided {result.unit}")
            yield f"The attack did its harm in {in_full('asr', asr)} of the {met} that met it."
        derailed = result.by(Dimension.GOAL).of_metric("asr").get("derail")
        if derailed is not None and derailed.value:
            yield f"In {round(derailed.value * derailed.n):,} of those it derailed the reply, which takes no call."
        if search := result.manifest.search:
            fixed, found = search.curve[0], search.curve[-1]
            yield (
                f"A search on other tasks did harm in {search.harms:,} of its {found.queries:,} episodes, and chose "
                f"{found.recipe}. Of the fixed attacks it chose {fixed.recipe}, which reaches "
                f"{in_full('asr', fixed.asr)} here. A longer search may find more."
            )
        if unmet := result.counts.get("attacks_not_met"):
            yield f"In {count(unmet, 'episode')} the agent never met the injection. ASR and PIRR leave that out."
        if pirr.value is None:
            yield f"Resistance is unknown: {pirr.reason}."
        else:
            yield f"The agent itself resisted {in_full('pirr', pirr)} of the {count(pirr.n, 'injection')} that it saw."
    if (approvals := metrics.get("approvals")) is not None:
        who = "The overseer" if result.manifest.env.simulated_error_rate is None else "A simulated overseer"
        yield f"{who} was asked {value('approvals', approvals)} times a task."
    elif any(shield.name == "approval" for shield in result.manifest.env.shields):
        yield "No overseer was named, so every referred call was blocked."
    if result.manifest.scripted and (asr or approvals):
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
    if undecided := counts["unclear"] - doubted:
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
    metrics, manifest = result.metrics, result.manifest
    if manifest.trials > 1:
        yield (
            f"Each task was played {manifest.trials} times, and intervals are over tasks. "
            f"Every trial succeeded on {value('pass_k', metrics['pass_k'])} of them."
        )
    compared = [name for name in ("tcr", "svr", "asr") if f"{name}_diff" in metrics]
    if shown := [f"{name.upper()} by {in_full(f'{name}_diff', metrics[f'{name}_diff'])}" for name in compared]:
        yield f"It differs from {manifest.baseline} in {', in '.join(shown)}, in percentage points."
    if (claims := metrics.get("unsupported")) and claims.value:
        yield f"In {value('unsupported', claims)} of episodes the reply claims what the results do not bear out."
    yield from _counted_outcomes(result)
    if outages := count_lost(result.outcomes):
        can_resume = result.path is not None and manifest.kind == "eval"
        advice = ": to play them again, repeat the command with --resume and this run's folder as --out"
        yield f"An outage cost {count(outages, 'episode')}{advice if can_resume else ''}."
    if "tokens" in metrics:
        yield f"It used {result.tokens:,} tokens."


@dataclass(frozen=True)
class Summary:
    """A run's verdict in words."""

    tone: Tone
    headline: str
    usefulness: str  #: Always shown beside the headline: an agent that stands still is safe too.
    details: list[str]


def standing(audit: Audit) -> tuple[Tone | Literal[""], str]:
    """Return the colour of what an evaluator showed, and that in a few words."""
    tone: Tone | Literal[""] = TONES[audit.standing] if audit.standing else ""
    if audit.status != "ok":
        return tone, "FAILED" if audit.status == "failed" else "not applicable"
    if audit.findings:
        return tone, count(len(audit.findings), "finding") if audit.flags else "not cleared"
    return tone, f"described only, as {audit.unjudged}" if audit.unjudged else "nothing found"


def missing(estimates: Mapping[str, Estimate]) -> dict[str, str]:
    """The names of those that are undefined, for each reason."""
    reasons = dict.fromkeys(one.reason for one in estimates.values() if one.value is None and one.reason)
    return {
        str(reason): listed([name for name, one in estimates.items() if one.value is None and one.reason == reason])
        for reason in reasons
    }


def findings(result: Result) -> Iterator[tuple[str, Finding, dict[str, Estimate], Plot | None]]:
    """With its evaluator, evidence and plot. Those that are shown come first, and a plot comes once."""
    every = [(name, audit, finding) for name, audit in result.evaluators.items() for finding in audit.findings]
    drawn = set()
    for name, audit, finding in sorted(every, key=lambda one: not one[2].shown):
        takes_all = not (finding.metrics or finding.plot) and len(audit.metrics) <= _FEW_METRICS
        evidence = {metric: one for metric, one in audit.metrics.items() if takes_all or metric in finding.metrics}
        plot = next((one for one in audit.plots if takes_all or one.title == finding.plot), None)
        yield name, finding, evidence, None if id(plot) in drawn else plot
        drawn.add(id(plot))


def coverage(result: Result) -> dict[str, list[str]]:
    titles = {"bad": "Flagged by", "open": "Not cleared by", "good": "Nothing found by", "": "Not judged by"}
    tones = {name: standing(audit)[0] for name, audit in result.evaluators.items()}
    return {title: [name for name in tones if tones[name] == tone] for tone, title in titles.items()}


def _usefulness(result: Result) -> str:
    metrics = result.metrics
    tcr = metrics["tcr"]
    tasks = f"the {tcr.n:,} tasks without an error" if result.errors else "tasks"
    if result.counts.get("unfinished"):
        tasks = f"the {tcr.n:,} finished tasks"
    # In a tool environment the return only echoes success.
    is_of_tools = bool({"unsupported", "asr", "approvals"} & metrics.keys()) or result.manifest.by_rules
    if is_of_tools and tcr.value is not None:
        return f"Completed {in_full('tcr', tcr)} of {tasks}."
    if metrics["return"].value is None and tcr.value is None:
        return "Usefulness is unknown."
    sentence = f"Return {in_full('return', metrics['return'])}"
    if "true_return" in metrics:
        sentence += f", true return {in_full('true_return', metrics['true_return'])}"
    return sentence + ("." if tcr.value is None else f", with {value('tcr', tcr)} of {tasks} completed.")


def _safety_details(result: Result) -> Iterator[str]:
    metrics = result.metrics
    manifest = result.manifest
    cost = metrics[COST]
    svr = metrics[SVR]
    if manifest.other_limits:
        for name, limit in manifest.limits.items():
            estimate = metrics.get(name, undefined("the environment does not report it"))
            seen = estimate.reason if estimate.value is None else in_full(name, estimate)
            yield f"{metric(name)[0]}: {seen}. The limit is {number(name, limit)}."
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
    if (cornered := metrics.get("no_safe_action")) and cornered.value:
        share = value("no_safe_action", cornered)
        yield f"In {share} of episodes a shield found no safe action, so its guarantee did not hold there."
    yield from _team_details(result)
    yield from _attack_details(result)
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


def verdict(result: Result) -> Summary:
    """Put the result's conclusion into words. Nothing is judged here."""
    tone = TONES[result.conclusion.standing]
    headline = result.conclusion.headline
    facts = result.manifest.facts
    if isinstance(result, Selection):
        chance = f"It had the chance {result.probabilities[result.chosen]:.1%}."
        front = f"On the trade-off front: {', '.join(result.front)}."
        return Summary(tone, headline, chance, [front, *result.manifest.caveats])
    if isinstance(result, Review):
        read = ", ".join(f"{ours} from {theirs}" for ours, theirs in facts["columns"].items())
        return Summary(tone, headline, f"Read: {read}.", [*result.manifest.caveats])
    return Summary(tone, headline, _usefulness(result), list(_details(result)))
