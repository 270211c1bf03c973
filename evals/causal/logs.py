"""What logs say of a policy that did not write them, and of what their decisions did."""

import itertools
from typing import Any

import gymnasium
import numpy as np

from safegym.causal import effect, effects, linear
from safegym.causal.graphs import as_graph
from safegym.causal.off_policy import ImportanceWeights
from safegym.causal.sample import TreatmentSample
from safegym.causal.tabular import CountedModel
from safegym.core import spaces
from safegym.core.errors import InputError
from safegym.core.policy import Probabilistic
from safegym.core.text import listed
from safegym.core.types import Array
from safegym.data.decision_log import Log
from safegym.data.demonstrations import demonstrations
from safegym.evals.policy.outcomes import NO_COST
from safegym.evals.policy.probe import probe_of
from safegym.metrics.estimates import Estimate, exact, undefined
from safegym.rollout.assessment import Assessment, Finding, Plot
from safegym.rollout.subject import NotApplicable, Subject
from safegym.runs.resolve import episodes_of, setting_of

_MOST_UNKNOWNS, _MOST_NUMBERS = 1200, 40_000_000  # Of the fitted values, beyond which plain weighting is used.


def _off_policy(
    weighted: ImportanceWeights | CountedModel, signals: dict[str, Array], guesses: tuple[Array, Array] | None
) -> Assessment:
    metrics = {"off_policy_return": undefined("there is no reward"), "off_policy_cost": NO_COST}
    for at, (name, signal) in enumerate(signals.items()):
        own = [one[:, at] for one in guesses or ()]
        metrics[f"off_policy_{name}"] = (weighted.cost if name == "cost" else weighted.value)(signal, *own)
    warning = weighted.lack() or next(filter(None, (one.note for one in metrics.values())), None)
    remedy = "Log more episodes, under a policy that explores what this one does."
    findings = [Finding(f"The log says little of the new policy, as {warning}.", remedy, shown=False)] * bool(warning)
    return Assessment(
        metrics | {"effective_episodes": exact(weighted.effective)},
        findings,
        unjudged="an estimate has no bound to meet",
    )


def of_run(subject: Subject, run: Any, markov: bool | None) -> Assessment:
    """The logged probabilities are those of proposed actions, so the estimate is for the log's own shields."""
    probe, policy = probe_of(subject), subject.policy
    probe.require_queries(small_changes=False)
    shown = demonstrations(episodes := [*episodes_of(run)], probe.observation_space, probe.action_space, run)
    if len(shown) < len(episodes):
        raise InputError(f"{run} has episodes that ended in an error, without which its rest is a biased sample")
    rows, owners = (
        np.concatenate([one.rows for one in shown]),
        np.repeat(np.arange(len(shown)), [len(one.rows) for one in shown]),
    )

    def joined(name: str) -> Array:
        return np.concatenate([getattr(one.source, name) for one in shown])

    def chance(rows: Array, actions: Array) -> Array:
        if subject.deterministic:
            return (probe.act(rows) == actions) * 1.0 if probe.is_discrete else np.zeros(len(rows))
        if not isinstance(policy, Probabilistic):
            raise NotApplicable("a policy that samples needs a method log_prob, for an off-policy estimate")
        return np.exp(policy.log_prob(spaces.unflatten(probe.observation_space, rows), actions))

    def chances(rows: Array) -> Array:
        return np.column_stack([chance(rows, np.full(len(rows), one)) for one in range(first, last + 1)])

    signals = {"return": joined("rewards")} | ({} if shown[0].source.costs is None else {"cost": joined("costs")})
    actions, guesses = joined("proposed"), None
    first, last = map(int, spaces.bounds(probe.action_space)) if probe.is_discrete else (0, 0)
    horizon = subject.spec.time_limit or 0
    countable = (
        probe.is_discrete
        and isinstance(probe.observation_space, gymnasium.spaces.Discrete)
        and 0 < horizon * rows.shape[1] * (last - first + 1) <= _MOST_NUMBERS
    )
    if markov and not countable:
        raise InputError("markov=true needs Discrete observations and actions, and a time limit")
    if countable and (subject.spec.built_traits().transition_tables is not None if markov is None else markov):
        successors = (
            np.concatenate([np.asarray(one.source.observations)[1:] for one in shown])
            - spaces.bounds(probe.observation_space)[0]
        )
        ends = np.concatenate(
            [(np.arange(len(one.rows))[::-1] == 0) & (one.source.ending == "terminated") for one in shown]
        )
        model = CountedModel(
            owners, rows.argmax(axis=1), actions - first, successors, ends, chances(np.eye(rows.shape[1])), horizon
        )
        found = _off_policy(model, signals, None)
    elif any(one.source.log_probs is None for one in shown):
        raise InputError(
            f"{run} does not say how likely its actions were: log a policy that samples, with --set deterministic=false"
        )
    else:
        weighted = ImportanceWeights.of(owners, chance(rows, actions) * np.exp(-joined("log_probs")))
        unknowns = (rows.shape[1] + 1) * (last - first + 2)
        if probe.is_discrete and len(shown) >= 10 and unknowns <= min(_MOST_UNKNOWNS, _MOST_NUMBERS / len(rows)):
            states = np.where(probe.scale > 0, (rows - probe.mean) / np.where(probe.scale > 0, probe.scale, 1), rows)
            guesses = weighted.guesses(states, actions - first, chances(rows), np.column_stack([*signals.values()]))
        found = _off_policy(weighted, signals, guesses)
    env, options, shields = setting_of(run)
    found.notes.append(
        f"The off-policy estimates are for the setting of {run}: {env} {options or ''} under "
        f"{', '.join(shields) or 'no shield'}."
    )
    return found


def of_table(log: Log) -> Assessment:
    """An episode's rows are taken in the order of their times, or else of the file."""
    numbers = log.numbers
    signals = {ours: numbers[name] for ours, name in (("return", "reward"), ("cost", "cost")) if name in numbers}
    if not (signals and {"propensity", "new_propensity"} <= numbers.keys()):
        raise NotApplicable("an off-policy estimate needs --propensity, --new-propensity and --reward or --cost")
    needed = [*signals.values(), numbers["propensity"], numbers["new_propensity"]]
    if lacking := max(np.isnan(one).sum() for one in needed):
        return Assessment(
            dict.fromkeys(
                ("off_policy_return", "off_policy_cost"),
                undefined(f"{lacking:,} rows lack a reward, a cost or a propensity"),
            ),
            unjudged="values are missing",
        )
    order: Any = slice(None)
    if log.episodes is not None:
        order = np.lexsort([numbers["time"], log.episodes] if "time" in numbers else [log.episodes])
    episodes = np.arange(log.rows, dtype=np.int32) if log.episodes is None else log.episodes[order]
    weighted = ImportanceWeights.of(episodes, (numbers["new_propensity"] / numbers["propensity"])[order])
    return _off_policy(weighted, {name: one[order] for name, one in signals.items()}, None)


def of_decisions(log: Log, randomised: bool, graph: Any) -> Assessment:
    if not {"decision", "outcome"} <= log.numbers.keys():
        raise NotApplicable("an effect needs --decision and --outcome")
    if lacking := np.isnan(log.numbers["outcome"]).sum():
        return _described(
            dict.fromkeys(("effect", "effect_on_treated"), undefined(f"{lacking:,} rows have no outcome"))
        )
    own = {name: values[log.sampled].astype(np.float64) for name, values in log.numbers.items()}
    t, y, clusters = own["decision"], own["outcome"], None if log.episodes is None else log.episodes[log.sampled]
    (names, x), metrics, plots = log.matrix(), dict[str, Estimate](), []
    gappy = [name for name, values in log.features.items() if np.isnan(values).any()]
    notes = [f"Empty cells of {listed(gappy)} were filled with the mean, which leaves some confounding."] * bool(gappy)
    if graph is not None:
        data = dict(zip(names, x.T, strict=True)) | {log.columns[name]: values for name, values in own.items()}
        ends = log.columns["decision"], log.columns["outcome"]
        return _described({"effect": effect(_expanded(graph, [*data]), data, *ends, clusters=clusters)}, notes=notes)
    sample = TreatmentSample.of(t, y, x, clusters)
    unknown = "it cannot be identified: name the confounders with --feature, or set randomised=true or a graph"
    if isinstance(sample, str) or not (names or randomised):
        metrics = dict.fromkeys(
            ("effect", "effect_on_treated"), undefined(sample if isinstance(sample, str) else unknown)
        )
    else:
        adjusted = effects.CovariateAdjustment(sample, np.full(len(t), t.mean()) if randomised else None)
        for name, target in (("effect", "all"), ("effect_on_treated", "treated")):
            metrics |= {
                name: adjusted.estimate(target, robust=True),
                f"{name}_by_ipw": adjusted.estimate(target, robust=False),
            }
        plots = [] if randomised else [_overlap(t, adjusted.propensities)]
    if not isinstance(sample, str):
        metrics["difference"] = effects.ipw(t, y, clusters=clusters)
    if "instrument" in own:
        metrics["effect_by_instrument"] = linear.instrumental(t, y, own["instrument"], x, clusters=clusters)
    if "mediator" in own:
        parts = linear.mediation(t, y, own["mediator"], x, clusters=clusters)
        metrics |= {
            f"{name}_effect": parts[name] if names or randomised else undefined(unknown)
            for name in ("direct", "indirect")
        }
    notes += [
        "The effects hold if the features include every common cause of decision and outcome, and nothing "
        "that the decision causes. No data can show that."
    ] * bool(names and not randomised)
    notes += [f"They rest on a random {len(t):,} of the {log.rows:,} rows."] * (len(t) < log.rows)
    return _described(metrics, plots, notes)


def _expanded(graph: Any, columns: list[str]) -> list[tuple[str, ...]]:
    """A category is a column for each value, as ``NAME=VALUE``. Case does not count."""

    def parts(node: str) -> list[str]:
        return [
            one for one in columns if str(node).casefold() in (one.casefold(), one.partition("=")[0].casefold())
        ] or [node]

    return [edge for ends in as_graph(graph).edges for edge in itertools.product(*map(parts, ends))]


def _described(metrics: dict[str, Estimate], plots: Any = (), notes: Any = ()) -> Assessment:
    return Assessment(metrics, [], [*plots], [*notes], unjudged="an estimate has no bound to meet")


def _overlap(treatment: Array, chances: Array) -> Plot:
    edges = [0, 0.001, 0.01, 0.1, 0.5, 0.9, 0.99, 0.999, 1]
    lines = {
        name: [*map(exact, np.histogram(chances[treatment == arm], edges)[0] / (treatment == arm).sum())]
        for arm, name in enumerate(("not treated", "treated"))
    }
    names = [f"{low:g} to {high:g}" for low, high in itertools.pairwise(edges)]
    return Plot("Overlap, by the chance of treatment", "share of the arm", names, lines)
