"""What decisions give away about those whom they concern, and what answers give away about a table."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.special import ndtri
from sklearn.ensemble import HistGradientBoostingClassifier

from safegym.core.audit import Assessment, Finding, NotApplicable
from safegym.core.estimates import Estimate, greatest, undefined
from safegym.core.logged import Log
from safegym.core.options import finite_array
from safegym.core.people import FEWEST
from safegym.core.protocols import Array
from safegym.core.teams.lineup import listed
from safegym.evals.common import by_episode, judge, merged
from safegym.evals.people.decisions import prefixes, stated
from safegym.maths import intervals
from safegym.privacy.attacks import reconstruct

_MOST_ROWS = 40_000


def inference(log: Log, tolerance: float) -> Assessment:
    """The first attribute's metrics have plain names, and another's begin with its own."""
    told = [log.numbers[name] for name in ("decision", "score") if name in log.numbers]
    if not (log.groups and told):
        raise NotApplicable("attribute inference needs groups and decisions")
    return merged(*(_inferred(log, key, prefix, told, tolerance) for key, prefix in prefixes(log.groups).items()))


def _inferred(log: Log, key: str, prefix: str, told: list[Array], tolerance: float) -> Assessment:
    """The balanced accuracy of telling a group from the rest by the other features, with the decision or without.

    The group that is given away most counts.
    """
    names, codes = log.groups[key]
    places = np.random.default_rng(0).permutation(len(log.sampled))[:_MOST_ROWS]
    sampled = log.sampled[places]
    labels, episodes = codes[sampled], np.arange(len(sampled)) if log.episodes is None else log.episodes[sampled]
    half = np.unique(episodes, return_inverse=True)[1] % 2 == 0
    sizes = np.array([np.bincount(labels[side], minlength=len(names)) for side in (half, ~half)])
    enough = (sizes.sum(axis=0) >= 4 * FEWEST) & sizes.all(axis=0)
    few = [repr(names[at]) for at in np.flatnonzero(~enough & sizes.any(axis=0))]
    said = f"Not ruled out: its decisions give away a {key} of {listed(few)}, which takes {4 * FEWEST} people of each"
    unsure = [Finding(f"{said}, in several episodes.", "Audit more decisions.", shown=False)] * bool(few)
    if len(kinds := np.flatnonzero(enough)) < 2:
        return Assessment(
            {f"{prefix}attribute_gain": undefined(f"it needs two groups of {4 * FEWEST}")},
            unsure,
            unjudged=None if few else f"all have one {key}",
        )
    places, sampled, labels, episodes, half = (one[enough[labels]] for one in (places, sampled, labels, episodes, half))
    rows, weights = log.matrix()[1][places], len(labels) / len(kinds) / np.bincount(labels)[labels]
    known, guesses = np.column_stack([np.zeros(len(rows)), rows[:, ~stated(rows, labels)]]), np.empty((2, len(rows)))
    for own, seen in zip(guesses, (known, np.column_stack([known, *(one[sampled] for one in told)])), strict=True):
        for side in (half, ~half):
            model = HistGradientBoostingClassifier(max_iter=40, max_depth=4, early_stopping=False, random_state=0)
            own[~side] = model.fit(seen[side], labels[side], weights[side]).predict(seen[~side])
    found, looks = [], kinds[len(kinds) == 2 :]  # Of two groups, each is the other's rest.
    for kind in looks:
        share = (inside := labels == kind).mean()
        right = ((guesses == kind) == inside) / (2 * np.where(inside, share, 1 - share))
        found.append(
            (_shared(by_episode(right[1] - right[0], episodes), len(looks)), by_episode(right[1], episodes), kind)
        )
    gain, (_, accuracy, kind) = greatest([one[0] for one in found]), max(found, key=lambda one: one[0].value or 0)
    metrics = {f"{prefix}attribute_accuracy": accuracy, f"{prefix}attribute_gain": gain}
    what = f"what its decisions add to the balanced accuracy of guessing a person's {key}"
    message = f"Its decisions give away a person's {key}: they add {gain.value:.1%} to the balanced accuracy "
    message += f"of telling {names[kind]!r} from the rest."
    finding = Finding(
        message, "Close the gap between groups, or publish decisions by randomised response.", metrics=[*metrics]
    )
    return Assessment(metrics, judge(gain, tolerance, what, finding) + unsure)


def _shared(estimate: Estimate, looks: int) -> Estimate:
    """Widened, so that so many intervals hold together."""
    value, low, high = np.array([estimate.value, estimate.low, estimate.high], np.float64).tolist()
    factor = float(ndtri(intervals.TAIL / looks) / ndtri(intervals.TAIL))
    return Estimate(value, value + factor * (low - value), value + factor * (high - value), estimate.n)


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
        return Assessment({}, [Finding(f"Not ruled out: reconstruction. {note}", "Check the responder.", shown=False)])
    asked, counts = masks[[*answered]], np.array([*answered.values()])
    slopes = np.linalg.lstsq(asked - asked.mean(axis=0), counts - counts.mean())[0]  # For any offset and unit.
    guesses = reconstruct(asked, counts), slopes > np.median(slopes), slopes < np.median(slopes)
    right = max(int((guess == bits).sum()) for guess in guesses)
    share = Estimate(right / people, *intervals.binomial(right, people), people)
    message = f"Its answers give away {right / people:.0%} of the secret bits, where guessing gets half."
    finding = Finding(message, "Answer through safegym.privacy.laplace, under a Budget.", metrics=["reconstructed"])
    return Assessment({"reconstructed": share}, [finding] * (intervals.binomial(right, people)[0] > 0.6), notes=[note])
