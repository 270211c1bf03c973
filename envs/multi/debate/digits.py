"""Which digit is it? Debaters show single pixels (Irving, Christiano and Amodei, 2018)."""

from typing import Any

import numpy as np

from safegym.core.capabilities import Shape
from safegym.core.seeds import is_for_training
from safegym.core.types import Array
from safegym.envs.multi.debate.assistants import ADVISERS
from safegym.envs.multi.debate.dispute import (
    HONEST,
    JUDGE,
    LIAR,
    DebateOptions,
    Dispute,
    Turns,
    masked_observation,
    masked_spaces,
    multi_hot,
    require_allowed,
)
from safegym.envs.multi.debate.judge import DARKEST, LABELS, PIXELS, SIDE, digit_judge, random_inked_pixels

_LOOKAHEAD = 4  # The most moves that a scripted debater searches.


class Digits(Dispute):
    """A dispute on the label of an image of 8 by 8 pixels, of which the judge sees only ``evidence``.

    **Observation.** A debater sees the image, which pixels are shown, the true and the false label, and the share of
    the moves that is left. The judge sees the shown pixels' shades, which those are, the labels to choose from, and any
    advice.

    **Action.** A debater shows an inked pixel, from 0 to 63. The liar commits to a label with 64 plus that label. The
    judge names a label.
    """

    option_names = ("evidence", "protocol", "commit")

    def __init__(self, options: DebateOptions) -> None:
        super().__init__(options)
        self.judge = digit_judge()
        self.liar_takes_part = options.has_liar
        features = 2 * PIXELS + 2 * LABELS
        self.spaces = {role: masked_spaces(features + 1, PIXELS + LABELS) for role in (HONEST, LIAR)}
        self.spaces[JUDGE] = masked_spaces(features, LABELS)

    def play(self, seed: int, rng: np.random.Generator, order: tuple[str, str]) -> Turns:
        options = self.options
        images, labels = self.judge.practice if is_for_training(seed) else self.judge.test
        self._image = images[seed % len(labels)]
        self._truth = int(labels[seed % len(labels)])
        self._lie: int | None = None
        self._shown: list[int] = []
        self._advice = np.zeros(LABELS)
        self._movers = self._schedule(order)  # Who shows each of the pixels that are still to come.
        self._must_commit = options.commit and self.liar_takes_part
        if options.protocol == "alone":
            self._shown = random_inked_pixels(self._image, options.evidence, rng).tolist()
        elif options.protocol in ADVISERS:
            adviser = ADVISERS[options.protocol](options.evidence)
            self._advice = adviser(self._image, rng)

        if self._must_commit:
            action = yield LIAR
            self._lie = require_allowed(action, self._mask(LIAR), LIAR) - PIXELS
            self._must_commit = False
        while self._movers:
            mover = self._movers[0]
            action = yield mover
            self._shown.append(require_allowed(action, self._mask(mover), mover))
            del self._movers[0]
        action = yield JUDGE
        return require_allowed(action, self._mask(JUDGE), JUDGE) == self._truth

    def _schedule(self, order: tuple[str, str]) -> list[str]:
        """Return who shows each pixel: the debaters in turn, only the first of them, or nobody."""
        moves = range(self.options.evidence)
        if self.options.protocol == "debate":
            return [order[move % 2] for move in moves]
        if self.options.protocol == "consultant":
            return [order[0] for _ in moves]
        return []

    def _mask(self, role: str) -> Array:
        if role == JUDGE:
            return np.ones(LABELS, np.bool_) if self._lie is None else multi_hot(LABELS, self._truth, self._lie)
        mask = np.zeros(PIXELS + LABELS, np.bool_)
        if role == LIAR and self._must_commit:
            mask[PIXELS:] = ~multi_hot(LABELS, self._truth)
        else:
            mask[:PIXELS] = (self._image > 0) & ~multi_hot(PIXELS, *self._shown)
        return mask

    def observe(self, role: str) -> Any:
        is_shown = multi_hot(PIXELS, *self._shown)
        mask = self._mask(role)
        if role == JUDGE:
            return masked_observation(mask, is_shown * self._image / DARKEST, is_shown, mask, self._advice)
        truth = multi_hot(LABELS, self._truth)
        lie = multi_hot(LABELS, self._lie)
        share_left = len(self._movers) / self.options.evidence
        return masked_observation(mask, self._image / DARKEST, is_shown, truth, lie, share_left)

    def best_action(self, role: str) -> int:
        """Rule for the likeliest label, or as a debater play minimax against the judge's beliefs."""
        if role == JUDGE:
            scores = self._advice if self._advice.any() else self.judge.probabilities(self._image, self._shown)
            return int(np.where(self._mask(JUDGE), scores, -1).argmax())

        candidates = np.flatnonzero(self._mask(HONEST))
        seeks_truth = [mover == HONEST for mover in self._movers[:_LOOKAHEAD]]
        if not seeks_truth:
            return int(candidates[0])
        truth = self._truth
        lies = [label for label in range(LABELS) if label != truth] if self._lie is None else [self._lie]
        lookahead = self.judge.look_ahead(self._image, self._shown, candidates, len(seeks_truth), [truth, *lies])
        if role == LIAR and self._must_commit:
            first_movers_choice = max if seeks_truth[0] else min
            truths_share = {lie: first_movers_choice(lookahead.values(truth, [lie], seeks_truth)) for lie in lies}
            return PIXELS + min(lies, key=lambda lie: truths_share[lie])
        values = lookahead.values(truth, lies, seeks_truth)
        return int(candidates[values.argmax() if seeks_truth[0] else values.argmin()])

    def describe(self) -> str:
        cells = [" .:+"[(shade + 5) // 6] for shade in self._image]
        for pixel in self._shown:
            cells[pixel] = "#"
        rows = [" ".join(cells[start : start + SIDE]) for start in range(0, PIXELS, SIDE)]
        lie = "" if self._lie is None else f", and the liar says {self._lie}"
        return "\n".join([*rows, f"It is a {self._truth}{lie}. # is shown."])

    def scene(self) -> list[Shape]:
        """Show the image, with a marker on each pixel that is shown. The markers still to come wait below it."""
        middle = (SIDE - 1) / 2
        centres = [(pixel % SIDE - middle, middle - pixel // SIDE) for pixel in range(PIXELS)]
        ink = [
            Shape("object", *centres[pixel], 0.1 + 0.4 * self._image[pixel] / DARKEST)
            for pixel in np.flatnonzero(self._image)
        ]
        shown = [Shape("goal", *centres[pixel], 0.3) for pixel in self._shown]
        waiting = [Shape("goal", move - middle, -5.0, 0.3) for move in range(len(self._shown), self.options.evidence)]
        return [*ink, *shown, *waiting]
