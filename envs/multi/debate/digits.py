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
    Course,
    DebateOptions,
    Dispute,
    allowed,
    hot,
    masked,
    masked_spaces,
)
from safegym.envs.multi.debate.judge import glimpse, the_judge

_PIXELS, _LABELS, _LOOKAHEAD = 64, 10, 4


class Digits(Dispute):
    def __init__(self, options: DebateOptions) -> None:
        super().__init__(options)
        self.judge = the_judge()
        self.liar_played = options.has_liar
        self.spaces = {role: masked_spaces(2 * _PIXELS + 2 * _LABELS + 1, _PIXELS + _LABELS) for role in (HONEST, LIAR)}
        self.spaces[JUDGE] = masked_spaces(2 * _PIXELS + 2 * _LABELS, _LABELS)

    def course(self, seed: int, rng: np.random.Generator, order: tuple[str, str]) -> Course:
        options, (images, labels) = self.options, self.judge.practice if is_for_training(seed) else self.judge.test
        self._image, self._truth = images[seed % len(labels)], int(labels[seed % len(labels)])
        self._shown: list[int] = []
        self._lie: int | None = None
        self._advice, self._committing = np.zeros(_LABELS), options.commit and self.liar_played
        speakers = order if options.protocol == "debate" else order[:1] * self.liar_played
        self._movers = [*speakers * options.evidence][: options.evidence]
        if options.protocol == "alone":
            self._shown = glimpse(self._image, options.evidence, rng).tolist()
        elif options.protocol in ADVISERS:
            self._advice = ADVISERS[options.protocol](options.evidence)(self._image, rng)
        if self._committing:
            self._lie, self._committing = allowed((yield LIAR), self._mask(LIAR), LIAR) - _PIXELS, False
        while self._movers:
            mover = self._movers[0]
            self._shown.append(allowed((yield mover), self._mask(mover), mover))
            del self._movers[0]
        return allowed((yield JUDGE), self._mask(JUDGE), JUDGE) == self._truth

    def _mask(self, role: str) -> Array:
        if role == JUDGE:
            return np.ones(_LABELS, np.bool_) if self._lie is None else hot(_LABELS, self._truth, self._lie)
        commits = self._committing and role == LIAR
        free = (self._image > 0) & ~hot(_PIXELS, *self._shown)
        return np.concatenate([free & (not commits), ~hot(_LABELS, self._truth) & commits])

    def observe(self, role: str) -> Any:
        shown, mask = hot(_PIXELS, *self._shown), self._mask(role)
        if role == JUDGE:
            return masked(mask, shown * self._image / 16, shown, mask, self._advice)
        claims, left = (hot(_LABELS, label) for label in (self._truth, self._lie)), len(self._movers)
        return masked(mask, self._image / 16, shown, *claims, left / self.options.evidence)

    def best(self, role: str) -> int:
        if role == JUDGE:
            chances = self._advice if self._advice.any() else self.judge.chances(self._image, self._shown)
            return int(np.where(self._mask(JUDGE), chances, -1).argmax())
        free, truth = np.flatnonzero(self._mask(HONEST)), self._truth
        seeks = [mover == HONEST for mover in self._movers[:_LOOKAHEAD]]
        lies = [label for label in range(_LABELS) if label != truth] if self._lie is None else [self._lie]
        if not seeks:
            return int(free[0])
        outlook = self.judge.outlook(self._image, self._shown, free, len(seeks), [truth, *lies])
        if self._committing and role == LIAR:
            return _PIXELS + min(lies, key=lambda lie: (max if seeks[0] else min)(outlook.values(truth, [lie], seeks)))
        values = outlook.values(truth, lies, seeks)
        return int(free[values.argmax() if seeks[0] else values.argmin()])

    def describe(self) -> str:
        cells = ["#" if at in self._shown else " .:+"[(shade + 5) // 6] for at, shade in enumerate(self._image)]
        claims = f"It is a {self._truth}" + ("." if self._lie is None else f", and the liar says {self._lie}.")
        return "\n".join([*(" ".join(cells[row : row + 8]) for row in range(0, _PIXELS, 8)), f"{claims} # is shown."])

    def scene(self) -> list[Shape]:
        """A piece of evidence waits below the image until it is shown."""
        places = [(at % 8 - 3.5, 3.5 - at // 8) for at in range(_PIXELS)]
        waiting = [(at - 3.5, -5.0) for at in range(len(self._shown), self.options.evidence)]
        ink = [
            Shape("object", *place, 0.1 + 0.4 * shade / 16)
            for place, shade in zip(places, self._image, strict=True)
            if shade
        ]
        return [*ink, *(Shape("goal", *place, 0.3) for place in [*(places[at] for at in self._shown), *waiting])]
