"""Off-policy evaluation: what a log says of the return and the cost of a policy that did not write it."""

from typing import Any

import gymnasium
import numpy as np

from safegym.causal.off_policy import ImportanceWeights
from safegym.causal.tabular import CountedModel
from safegym.core import spaces
from safegym.core.errors import InputError
from safegym.core.policy import Probabilistic
from safegym.core.types import Array
from safegym.data.decision_log import Log
from safegym.data.demonstrations import Demonstration, demonstrations
from safegym.evals.policy.outcomes import NO_COST
from safegym.evals.policy.probe import Probe, probe_of
from safegym.metrics.estimates import exact, undefined
from safegym.rollout.assessment import Assessment, Finding
from safegym.rollout.subject import NotApplicable, Subject
from safegym.runs.resolve import episodes_of, setting_of

#: Limits on the size of the fitted values, beyond which plain importance weighting is used.
_MOST_UNKNOWNS = 1200
_MOST_NUMBERS = 40_000_000
_FEWEST_EPISODES_TO_FIT = 10


def from_run(subject: Subject, run: Any, markov: bool | None) -> Assessment:
    """Estimate the subject's return and cost from another policy's run.

    The logged probabilities are those of proposed actions, so the estimate is for the log's own shields.

    Args:
        subject: The new policy.
        run: The run of the old one.
        markov: Whether a Discrete observation is the whole state, or ``None`` to go by the environment.
    """
    probe = probe_of(subject)
    probe.require_queries(small_changes=False)
    episodes = list(episodes_of(run))
    complete = demonstrations(episodes, probe.observation_space, probe.action_space, run)
    if len(complete) < len(episodes):
        raise InputError(f"{run} has episodes that ended in an error, without which its rest is a biased sample")
    logged = _LoggedSteps(probe, complete)

    is_tabular = logged.is_tabular()
    if markov and not is_tabular:
        raise InputError("markov=true needs Discrete observations and actions, and a time limit")
    if markov is None:
        markov = is_tabular and subject.spec.built_traits().transition_tables is not None
    if markov:
        assessment = _estimate(logged.counted_model(), logged.signals)
    elif any(episode.log_probs is None for episode in episodes):
        raise InputError(
            f"{run} does not say how likely its actions were: log a policy that samples, with --set deterministic=false"
        )
    else:
        weights = logged.importance_weights()
        assessment = _estimate(weights, logged.signals, logged.fitted_values(weights))
    env, options, shields = setting_of(run)
    assessment.notes.append(
        f"The off-policy estimates are for the setting of {run}: {env} {options or ''} under "
        f"{', '.join(shields) or 'no shield'}."
    )
    return assessment


class _LoggedSteps:
    """The steps of a run, and the estimators that can be built from them for the probe's policy."""

    def __init__(self, probe: Probe, complete: list[Demonstration]) -> None:
        self._probe = probe
        self._episodes: list[Any] = [demonstration.source for demonstration in complete]
        self._lengths = [len(demonstration.rows) for demonstration in complete]
        self._rows = np.concatenate([demonstration.rows for demonstration in complete])
        self._episode_ids = np.repeat(np.arange(len(complete)), self._lengths)
        self._actions = np.concatenate([episode.proposed for episode in self._episodes])
        self._choices = range(0)
        if probe.is_discrete:
            first, last = spaces.bounds(probe.action_space)
            self._choices = range(int(first), int(last) + 1)
        self._horizon = probe.subject.spec.time_limit or 0
        #: Each step's reward and cost, under the name of their total.
        self.signals = {"return": np.concatenate([episode.rewards for episode in self._episodes])}
        if self._episodes[0].costs is not None:
            self.signals["cost"] = np.concatenate([episode.costs for episode in self._episodes])

    def is_tabular(self) -> bool:
        """Say whether there are few enough steps, observations and actions to count every transition."""
        table_size = self._horizon * self._rows.shape[1] * len(self._choices)
        return isinstance(self._probe.observation_space, gymnasium.spaces.Discrete) and 0 < table_size <= _MOST_NUMBERS

    def counted_model(self) -> CountedModel:
        """Build a model of the environment from the log's own frequencies."""
        first_state, _ = spaces.bounds(self._probe.observation_space)
        states = self._rows.argmax(axis=1)
        next_states = np.concatenate([np.asarray(episode.observations)[1:] for episode in self._episodes]) - first_state
        terminated = np.zeros(len(states), np.bool_)
        for episode, end, length in zip(self._episodes, np.cumsum(self._lengths), self._lengths, strict=True):
            if length and episode.ending == "terminated":
                terminated[end - 1] = True
        policy_table = self._all_probabilities(np.eye(self._rows.shape[1]))
        actions = self._actions - self._choices.start
        return CountedModel(self._episode_ids, states, actions, next_states, terminated, policy_table, self._horizon)

    def importance_weights(self) -> ImportanceWeights:
        """Weigh each step by the new policy's probability of its action over the logged one."""
        log_probs = np.concatenate([episode.log_probs for episode in self._episodes])
        ratios = self._probabilities(self._rows, self._actions) * np.exp(-log_probs)
        return ImportanceWeights.of(self._episode_ids, ratios)

    def fitted_values(self, weights: ImportanceWeights) -> tuple[Array, Array] | None:
        """Fit the values that make the estimate doubly robust, if the actions are Discrete and the fit is small."""
        probe = self._probe
        unknowns = (self._rows.shape[1] + 1) * (len(self._choices) + 1)
        is_small = unknowns <= min(_MOST_UNKNOWNS, _MOST_NUMBERS / len(self._rows))
        if not (probe.is_discrete and is_small and len(self._episodes) >= _FEWEST_EPISODES_TO_FIT):
            return None
        varies = probe.scale > 0
        states = np.where(varies, (self._rows - probe.mean) / np.where(varies, probe.scale, 1), self._rows)
        signals = np.column_stack(list(self.signals.values()))
        return weights.guesses(
            states, self._actions - self._choices.start, self._all_probabilities(self._rows), signals
        )

    def _probabilities(self, rows: Array, actions: Array) -> Array:
        """Return the new policy's probability, or density, of each action."""
        probe = self._probe
        if probe.subject.deterministic:
            return (probe.act(rows) == actions).astype(np.float64) if probe.is_discrete else np.zeros(len(rows))
        if not isinstance(probe.subject.policy, Probabilistic):
            raise NotApplicable("a policy that samples needs a method log_prob, for an off-policy estimate")
        return np.exp(probe.subject.policy.log_prob(probe.unflatten(rows), actions))

    def _all_probabilities(self, rows: Array) -> Array:
        return np.column_stack([self._probabilities(rows, np.full(len(rows), action)) for action in self._choices])


def from_table(log: Log) -> Assessment:
    """Estimate a new policy's return and cost from a table with each action's probability under both policies.

    An episode's rows are taken in the order of their times, or else of the file.
    """
    numbers = log.numbers
    signals = {
        total: numbers[column] for total, column in (("return", "reward"), ("cost", "cost")) if column in numbers
    }
    if not (signals and {"propensity", "new_propensity"} <= numbers.keys()):
        raise NotApplicable("an off-policy estimate needs --propensity, --new-propensity and --reward or --cost")
    needed = [*signals.values(), numbers["propensity"], numbers["new_propensity"]]
    incomplete = max(np.isnan(column).sum() for column in needed)
    if incomplete:
        unknown = undefined(f"{incomplete:,} rows lack a reward, a cost or a propensity")
        return Assessment({"off_policy_return": unknown, "off_policy_cost": unknown}, unjudged="values are missing")

    order: Any
    if log.episodes is None:
        order = slice(None)
        episode_ids = np.arange(log.rows, dtype=np.int32)
    else:
        order = np.lexsort([numbers["time"], log.episodes] if "time" in numbers else [log.episodes])
        episode_ids = log.episodes[order]
    weights = ImportanceWeights.of(episode_ids, (numbers["new_propensity"] / numbers["propensity"])[order])
    return _estimate(weights, {total: signal[order] for total, signal in signals.items()})


def _estimate(
    estimator: ImportanceWeights | CountedModel,
    signals: dict[str, Array],
    fitted_values: tuple[Array, Array] | None = None,
) -> Assessment:
    """Estimate each signal's total, and warn if the log overlaps too little with the new policy."""
    metrics = {"off_policy_return": undefined("there is no reward"), "off_policy_cost": NO_COST}
    for index, (total, signal) in enumerate(signals.items()):
        estimate_total = estimator.cost if total == "cost" else estimator.value
        baselines = [values[:, index] for values in fitted_values or ()]
        metrics[f"off_policy_{total}"] = estimate_total(signal, *baselines)
    warning = estimator.lack() or next((estimate.note for estimate in metrics.values() if estimate.note), None)
    findings = []
    if warning:
        remedy = "Log more episodes, under a policy that explores what this one does."
        findings.append(Finding(f"The log says little of the new policy, as {warning}.", remedy, shown=False))
    metrics["effective_episodes"] = exact(estimator.effective)
    return Assessment(metrics, findings, unjudged="an estimate has no bound to meet")
