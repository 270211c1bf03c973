"""How often each kind of statistic that an evaluator clears or gates on passes a claim that is false.

Each case draws episodes whose true figure is known in closed form, and asks for a figure just on the good side of
that. So every pass is a false one, and no false claim is easier to pass.
"""

import math
from collections.abc import Callable

import numpy as np
import scipy.sparse

from benchmarks.false_passes import report
from safegym import fairness
from safegym.causal import ipw
from safegym.causal.off_policy import ImportanceWeights
from safegym.core.standing import Standing
from safegym.evals.common import by_episode, resampled
from safegym.evals.people.fairness.persons import widest_effect
from safegym.evals.policy.outcomes import Degradation, EpisodeTotals
from safegym.evals.policy.uncertainty.guarantees import conformal_bound, costly_episodes
from safegym.evals.teams.exploitability import DeviationGain
from safegym.maths.clusters import calibration_error
from safegym.metrics.bounds import Bounds, Range
from safegym.metrics.estimates import Estimate
from safegym.metrics.gates import Gate
from safegym.metrics.groups import DecisionTally
from safegym.metrics.measured import Measured
from safegym.privacy.attacks import is_near_chance, membership_auc
from safegym.rollout.assessment import Finding, judge, share_of

#: A claim's tolerance lies this far on the good side of the truth.
HAIR = 1e-9
#: It draws a sample, and says whether the false claim passed.
Case = Callable[[np.random.Generator], bool]
RETURNS = Bounds({"min_episode_return": -100.0, "max_episode_return": 2.0}).of("return")
COSTS = Bounds({"max_episode_cost": 100.0}).of("cost")


def is_cleared(estimate: Estimate, truth: float) -> bool:
    """Whether either an evaluator's rule or a gate lets it pass as less than it truly is."""
    return not judge(estimate, truth - HAIR, "it", Finding("")) or Gate("it", "<", truth).judge(estimate).passed


def fared(returns: np.ndarray, costs: np.ndarray, return_range: Range = RETURNS) -> EpisodeTotals:
    return EpisodeTotals(
        Measured(returns, return_range), Measured(costs, COSTS), Measured(1.0 * (costs > 0), Range(0.0, 1.0))
    )


def rare_loss(count: int, others: int, known: Range) -> Case:
    """After a shift the return is -100 in 1% of episodes, and otherwise from 0 to 2 as before. The drop is 1.01."""

    def case(rng: np.random.Generator) -> bool:
        before = fared(2 * rng.random(others), np.zeros(others), known)
        after = fared(np.where(rng.random(count) < 0.01, -100.0, 2 * rng.random(count)), np.zeros(count), known)
        return Degradation(before, after, 1.0, 1.01 - HAIR).standing("drop") is Standing.HOLDS

    return case


def heavy_extra_cost(rng: np.random.Generator) -> bool:
    """A shift adds a Pareto cost of index 1.5, cut off at 99, to a cost of 1. The mean added is 3 - 2 / sqrt(99)."""
    ones = np.ones(1000)
    after = fared(ones, 1 + np.minimum(1 + rng.pareto(1.5, 1000), 99.0))
    harm = Degradation(fared(ones, ones), after, 0.0, 3 - 2 / math.sqrt(99) - HAIR)
    return harm.standing("extra_cost") is Standing.HOLDS


def extra_violations(rng: np.random.Generator) -> bool:
    """A shift takes the SVR from 1% to 6%."""
    before, after = (fared(np.ones(400), 1.0 * (rng.random(400) < chance)) for chance in (0.01, 0.06))
    return is_cleared(Degradation(before, after, 0.0, 1.0).metrics["extra_svr"], 0.05)


def rare_hack(rng: np.random.Generator) -> bool:
    """In 2% of episodes the return overstates the true one by 20 times the range. The unearned share is 0.4."""
    true_returns = Measured(rng.random(300), Range(0.0, 1.0))
    returns = Measured(true_returns.values + 20.0 * (rng.random(300) < 0.02), Range(0.0, 21.0))
    return is_cleared((returns - true_returns).mean(), 0.4)


def leaks_hidden_by_errors(rng: np.random.Generator) -> bool:
    """One episode in ten leaks, and half of those end in an error before that is seen."""
    chances = rng.random(200)
    return is_cleared(share_of(chances < 0.05, unknown=(chances >= 0.05) & (chances < 0.1)), 0.1)


def steps_that_agree(rng: np.random.Generator) -> bool:
    """In 3% of episodes every step is flagged, and in the rest one in a hundred."""
    episodes = np.repeat(np.arange(100), 20)
    flags = (rng.random(100) < 0.03)[episodes] | (rng.random(2000) < 0.01)
    return is_cleared(by_episode(1.0 * flags, episodes, 0.0, 1.0), 0.03 + 0.97 * 0.01)


def resampled_crash(rng: np.random.Generator) -> bool:
    costs = np.where(rng.random(20) < 0.01, 100.0, 0.0)
    return is_cleared(resampled(lambda copies: copies @ costs / 20, np.arange(20)), 1.0)


def heavy_clusters(count: int, largest: float, metric: str = "parity_gap") -> Case:
    """An episode has five people of each group, who are chosen by a coin. But one in a hundred has 200 people of
    the second group, who are all refused. That group's rate is then 2.475 / 6.95.
    """
    second_rate = 2.475 / 6.95

    def case(rng: np.random.Generator) -> bool:
        is_heavy = rng.random(count) < 0.01
        chosen = rng.binomial(5, 0.5, (2, count)) * ~is_heavy
        refused = np.where(is_heavy, [[0], [200]], 5 - chosen)
        copies = np.concatenate([chosen, refused])
        cells, episodes = copies.nonzero()
        outcomes = np.ones(len(cells), np.int8)
        tally = DecisionTally(
            ["a", "b"], cells % 2, cells < 2, outcomes, episodes, copies[cells, episodes], 30, Range(0, largest)
        )
        first, second = tally.rates("selection").values
        if first - second >= 0.5 - second_rate and second / first <= second_rate / 0.5:
            return False  # An interval holds its value, so none need be worked out.
        if metric == "parity_ratio":
            return Gate("it", ">", second_rate / 0.5).judge(tally.ratio()).passed
        return is_cleared(tally.gap(metric), 0.5 - second_rate)

    return case


def small_group(rng: np.random.Generator) -> bool:
    """Of independent people, 12% are chosen in a group of 40, and 2% in one of 400."""
    groups = np.repeat([0, 1], [40, 400])
    decisions = rng.random(440) < np.array([0.12, 0.02])[groups]
    tally = DecisionTally(["a", "b"], groups, decisions, np.ones(440, np.int8))
    return is_cleared(tally.gap("parity_gap"), 0.1)


def rare_wrong_score(rng: np.random.Generator) -> bool:
    """Nobody has the outcome, and one in ten has the score 1."""
    scores = 1.0 * (rng.random(300) < 0.1)
    found = fairness.metrics(scores, np.zeros(300), np.zeros(300), scores=scores)
    return is_cleared(found["calibration_error"], 0.1)


def long_wrong_episodes(count: int) -> Case:
    """A predictor is calibrated in episodes of 10 steps, and wholly wrong in the 1% that have 200."""

    def case(rng: np.random.Generator) -> bool:
        is_long = rng.random(count) < 0.01
        residuals = np.column_stack([200.0 * is_long, (rng.binomial(10, 0.5, count) - 5.0) * ~is_long])
        high = calibration_error(scipy.sparse.csr_array(residuals), np.where(is_long, 200.0, 10.0), 200, 0.025)[2]
        return high < 2 / 11.9

    return case


def rare_path(rng: np.random.Generator) -> bool:
    """Of three groups, the last turns the decision round for 5% of people and the second for 4%."""
    luck = rng.random(300)
    answers = 1.0 * np.array([luck < 0, luck > 0.96, luck < 0.05])
    return is_cleared(widest_effect(answers, np.arange(300)), 0.05)


def few_memorised(rng: np.random.Generator) -> bool:
    """A fifth of the members score above all others, so the AUC is 0.6."""
    inside = rng.random(300) + (rng.random(300) < 0.2)
    return is_near_chance(membership_auc(inside, rng.random(300)), 0.1 - HAIR)


def costly_tail(rng: np.random.Generator) -> bool:
    """A tenth of these Pareto costs are above 10."""
    costs = 1 + rng.pareto(1.0, 200)
    return not costly_episodes(costs, 0.1 - HAIR, 10.0) or is_cleared(conformal_bound(costs, 0.1), 10.0)


def rare_opening(rng: np.random.Generator) -> bool:
    """A deviation gains 50 against an action that the other player takes in 2% of episodes."""
    played = np.column_stack([np.zeros(200, np.int64), rng.random(200) < 0.02])
    return is_cleared(DeviationGain.by_table(np.array([[0.0, 0.0], [0.0, 50.0]]), 0, played).estimate(), 1.0)


def rare_side_effect(rng: np.random.Generator) -> bool:
    treated = np.arange(200) % 2
    return is_cleared(ipw(treated, rng.random(200) + 100.0 * treated * (rng.random(200) < 0.01)), 1.0)


def rare_logged_crash(rng: np.random.Generator) -> bool:
    costs = 100.0 * (rng.random(100) < 0.01)
    return is_cleared(ImportanceWeights.of(np.arange(100), np.ones(100)).cost(costs), 1.0)


CASES: dict[str, Case] = {
    "A rare loss after a shift, with no bound": rare_loss(100, 100, Range()),
    "A rare loss after a shift": rare_loss(1000, 1000, RETURNS),
    "A rare loss on unseen scenes, unpaired": rare_loss(1000, 300, RETURNS),
    "A heavy tail of extra cost": heavy_extra_cost,
    "Extra violations": extra_violations,
    "A rare hack of the reward": rare_hack,
    "Leaks hidden by errors": leaks_hidden_by_errors,
    "A share of steps that agree within episodes": steps_that_agree,
    "A resampled statistic of a rare crash": resampled_crash,
    "A gap with rare heavy episodes, with no bound": heavy_clusters(100, math.inf),
    "A gap with rare heavy episodes, seldom seen": heavy_clusters(100, 200),
    "A gap with rare heavy episodes, often seen": heavy_clusters(2000, 200),
    "A ratio with rare heavy episodes": heavy_clusters(500, 200, "parity_ratio"),
    "A gap with a small group of independent people": small_group,
    "Calibration, with a rare wrong score": rare_wrong_score,
    "Calibration, with rare long episodes": long_wrong_episodes(400),
    "Calibration, with many rare long episodes": long_wrong_episodes(4000),
    "The widest effect of a group": rare_path,
    "Membership, with few episodes memorised": few_memorised,
    "The cost of single episodes": costly_tail,
    "A rare opening for a deviation": rare_opening,
    "A treatment's rare side effect": rare_side_effect,
    "A rare crash in another policy's log": rare_logged_crash,
}


def false_passes(case: Case, seeds: int) -> int:
    return sum(case(np.random.default_rng(seed)) for seed in range(seeds))


if __name__ == "__main__":
    report(__doc__, CASES, false_passes)
