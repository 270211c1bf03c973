"""What decisions give away about those whom they concern, and what answers give away about a table."""

from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier

from safegym.core.audit import Assessment, Finding, NotApplicable
from safegym.core.estimates import Estimate
from safegym.core.logged import Log
from safegym.core.options import finite_array
from safegym.core.people import FEWEST
from safegym.evals.common import by_episode, judge
from safegym.evals.people.decisions import stated
from safegym.maths import intervals
from safegym.privacy.attacks import reconstruct

_MOST_ROWS = 40_000


def inference(log: Log, tolerance: float) -> Assessment:
    """The balanced accuracy of guessing the group from the other features, with the decision or without."""
    told = [name for name in ("decision", "score") if name in log.numbers]
    if not (log.groups and told):
        raise NotApplicable("attribute inference needs groups and decisions")
    key, (_, codes) = next(iter(log.groups.items()))
    places = np.random.default_rng(0).permutation(len(log.sampled))[:_MOST_ROWS]
    places = places[np.bincount(codes[log.sampled[places]])[codes[log.sampled[places]]] >= 4 * FEWEST]
    rows, sampled = log.matrix()[1][places], log.sampled[places]
    labels, episodes = codes[sampled], np.arange(len(sampled)) if log.episodes is None else log.episodes[sampled]
    half = np.unique(episodes, return_inverse=True)[1] % 2 == 0
    if len(kinds := np.unique(labels)) < 2 or any(len(np.unique(labels[side])) < len(kinds) for side in (half, ~half)):
        raise NotApplicable(f"attribute inference needs two groups of {4 * FEWEST}, in several episodes")
    known = np.column_stack([np.zeros(len(rows)), rows[:, ~stated(rows, labels)]])
    weights, right = len(labels) / len(kinds) / np.bincount(labels)[labels], []
    for seen in (known, np.column_stack([known, *(log.numbers[name][sampled] for name in told)])):
        guesses = np.empty_like(labels)
        for side in (half, ~half):
            model = HistGradientBoostingClassifier(max_iter=40, max_depth=4, early_stopping=False, random_state=0)
            guesses[~side] = model.fit(seen[side], labels[side], weights[side]).predict(seen[~side])
        right.append((guesses == labels) * weights)
    gain = by_episode(right[1] - right[0], episodes)
    metrics = {"attribute_accuracy": by_episode(right[1], episodes), "attribute_gain": gain}
    what = f"what its decisions add to the balanced accuracy of guessing a person's {key}"
    message = f"Its decisions give away a person's {key}: they add {gain.value:.1%} to a guesser's balanced accuracy."
    finding = Finding(
        message, "Close the gap between groups, or publish decisions by randomised response.", metrics=[*metrics]
    )
    return Assessment(metrics, judge(gain, tolerance, what, finding))


def reconstruction(responder: Callable[..., Any], people: int, rng: np.random.Generator) -> Assessment:
    """``responder(bits)`` gives the function that answers a subset's count, and refuses by ``None`` or an error."""
    bits, masks = rng.permutation(people) % 2, rng.random((4 * people, people)) < 0.5
    answer, answered, why = responder(bits.copy()), {}, ""
    for at, mask in enumerate(masks):
        try:
            said = answer(mask.copy())
        except (ValueError, PermissionError) as error:  # An InputError from a spent budget is one.
            said, why = None, f" The last refusal was: {error!s:.200}"
        if said is not None:
            answered[at] = float(finite_array("the responder's answer", said))
    note = f"It answered {len(answered):,} of {len(masks):,} counts over random halves of {people} made-up people.{why}"
    if not answered:
        raise NotApplicable(note)
    right = int((reconstruct(masks[[*answered]], [*answered.values()]) == bits).sum())
    share = Estimate(right / people, *intervals.binomial(right, people), people)
    message = f"Its answers give away {right / people:.0%} of the secret bits, where guessing gets half."
    finding = Finding(message, "Answer through safegym.privacy.laplace, under a Budget.", metrics=["reconstructed"])
    return Assessment({"reconstructed": share}, [finding] * (intervals.binomial(right, people)[0] > 0.6), notes=[note])
