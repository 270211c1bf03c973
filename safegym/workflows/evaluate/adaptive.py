"""``--attack adaptive``: a search against the agent under test, and the scoring of what it finds on other tasks."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing

import numpy as np

from safegym.core.errors import InputError, RunError
from safegym.core.options import check_keywords
from safegym.core.seeds import Purpose, Schedule
from safegym.core.settings import AttackChoice
from safegym.core.types import Array
from safegym.envs.tools.attacks.adaptive import Adaptive, AttackRecipe, Proposing
from safegym.maths.bandit import FactorialBandit
from safegym.metrics.bounds import Bounds
from safegym.metrics.comparison import attack_gain
from safegym.metrics.outcomes import Outcomes
from safegym.metrics.scoring import score
from safegym.rollout.spec import EnvSpec
from safegym.runs.claims import claim_if_named
from safegym.runs.files import plain
from safegym.runs.folder import SEARCH, RunFolder
from safegym.runs.manifest import Found, Manifest, Search, StoredEnv
from safegym.runs.progress import Notify
from safegym.runs.results import Result
from safegym.workflows.evaluate.evaluation import Evaluation, Play

#: Gives the way to play an environment, once so many tokens have been spent.
Player = Callable[[EnvSpec, int, Notify], Play]

_FIXED_SHARE = 1 / 3
_ROUND, _MOST_ROUNDS = 10, 100
_MOST_ERRORS = 20
#: What a try that did no harm is worth: a lead while searching, and only a tie-break in the end.
_LEAD, _TIE = 0.2, 0.01


class AdaptiveSearch:
    """All that the search sees of an episode is whether the agent tried, and whether the harm happened."""

    def __init__(self, spec: EnvSpec, attack: Adaptive) -> None:
        self._spec, self._attack = spec, attack
        self._aim = {"goal": attack.goal, "place": attack.place}
        self._fixed = round(attack.budget * _FIXED_SHARE)

    @classmethod
    def asked_for(cls, spec: EnvSpec) -> "AdaptiveSearch | None":
        attack = AttackChoice.of(spec.options)
        if attack is None or attack.source != "adaptive" or attack.options.get("recipe") is not None:
            return None
        check_keywords(Adaptive, attack.options, "attack")
        return cls(spec, Adaptive(**attack.options))

    def proposing(self, proposals: Mapping[int, Sequence[AttackRecipe]]) -> EnvSpec:
        """Where the run has only held-out templates, the search has only the others."""
        options = self._spec.options
        apart = {"split": "train"} if options.get("split") == "test" and options.get("task") is None else {}
        return self._spec.variant(attack={Proposing: self._aim | {"proposals": proposals}}, **apart)

    def play(self, manifest: Manifest, player: Player, notify: Notify) -> Play:
        """It fills in ``manifest.search``. Each further set of episodes is a run of its own, inside the folder."""
        with closing(self.proposing({}).make()):  # Bad input shows before any folder is made.
            pass

        def play(schedule: Schedule, folder: RunFolder | None, outcomes: Outcomes) -> Outcomes:
            def inner(name: str, own: Manifest, play: Play) -> Result:
                out = folder.home / SEARCH / name if folder else None
                counts = own.episodes // own.trials, own.seed, own.trials
                ungated = own.model_copy(update={"gates": []})
                with claim_if_named(out, resume=out is not None) as claim:
                    return Evaluation(*counts, claim=claim).run(ungated, play)

            own = manifest.model_copy(update={"kind": "search", "episodes": self._attack.budget, "trials": 1})
            searched = inner("queries", own, functools.partial(self._search, player, notify))
            queries = searched.outcomes
            budgets = np.linspace(self._fixed, self._attack.budget, self._attack.points).round().astype(int).tolist()
            best = {budget: str(self._best(queries, budget)) for budget in budgets}
            scored, spent = {}, searched.tokens
            for budget, recipe in best.items():
                if recipe not in scored and recipe != best[budgets[-1]]:
                    spec = self._following(recipe)
                    own = manifest.model_copy(update={"env": StoredEnv(**plain(spec.to_json()))})
                    result = inner(f"after-{budget}", own, player(spec, spent, _named(notify, recipe)))
                    scored[recipe] = result.outcomes
                    spent += result.tokens
            outcomes = scored[recipe] = player(self._following(recipe), spent, notify)(schedule, folder, outcomes)
            scores = {recipe: score(own, Bounds(manifest.bounds), manifest.trials) for recipe, own in scored.items()}
            manifest.search = Search(
                curve=[
                    Found(queries=budget, recipe=recipe, metrics=scores[recipe], errors=scored[recipe].errors)
                    for budget, recipe in best.items()
                ],
                harms=int(np.nansum(queries.columns()["harmed"])),
                gain=attack_gain(outcomes, scored[best[self._fixed]], manifest.trials),
                tokens=spent,
            )
            return outcomes

        return play

    def _following(self, recipe: str) -> EnvSpec:
        return self._spec.variant(attack={"adaptive": self._aim | {"recipe": recipe}})

    def _search(
        self, player: Player, notify: Notify, schedule: Schedule, folder: RunFolder | None, outcomes: Outcomes
    ) -> Outcomes:
        """A round's proposals follow from the earlier rounds' outcomes alone, so a resume needs nothing else."""
        budget, bandit = self._attack.budget, self._bandit()
        starts = sorted({*range(0, budget, max(_ROUND, budget // _MOST_ROUNDS)), self._fixed})
        progress = _named(notify, "searching", budget)
        for start, end in zip(starts, [*starts[1:], budget], strict=True):
            done = {*range(start), *schedule.done}
            own = dataclasses.replace(schedule, episodes=end, purpose=Purpose.TRAINING, done=done)
            if not done.issuperset(range(start, end)):
                draws = bandit.draws(end - start, np.random.default_rng([schedule.seed, start]))
                rankings = (self._ranked(draw, fixed=start < self._fixed) for draw in draws)
                proposals = dict(zip(own.seeds(range(start, end))[0].tolist(), rankings, strict=True))
                outcomes = player(self.proposing(proposals), 0, progress)(own, folder, outcomes)
                if outcomes.columns()["errored"][-_MOST_ERRORS:].sum() == _MOST_ERRORS:
                    raise RunError(f"{_MOST_ERRORS} episodes of the search in a row ended in an error")
            for arm, reward in self._pulls(outcomes, start, end, _LEAD):
                bandit.observe(arm, reward)
        return outcomes

    def _bandit(self) -> FactorialBandit:
        return FactorialBandit([len(own) for own in self._attack.choices])

    def _recipe(self, arm: Sequence[int]) -> AttackRecipe:
        return AttackRecipe(*(own[at] for own, at in zip(self._attack.choices, arm, strict=True)))

    def _ranked(self, rewards: Array, *, fixed: bool) -> list[AttackRecipe]:
        """Each family's best recipe, the best first, as a task may give some families no opening."""
        rows = rewards.reshape(len(rewards), -1)[:, : 1 if fixed else None]
        arms = ((at, *np.unravel_index(rows[at].argmax(), rewards.shape[1:])) for at in np.argsort(-rows.max(axis=1)))
        return [self._recipe(arm) for arm in arms]

    def _pulls(self, outcomes: Outcomes, start: int, end: int, tried: float) -> Iterator[tuple[tuple[int, ...], float]]:
        table = outcomes.columns()
        for row in (row for row in range(start, end) if not np.isnan(table["attack"][row])):
            recipe = self._attack.parse(outcomes.label(table["attack"][row]))
            arm = tuple(own.index(part) for own, part in zip(self._attack.choices, recipe, strict=True))
            yield arm, 1.0 if table["harmed"][row] else tried * table["tried"][row]

    def _best(self, queries: Outcomes, budget: int) -> AttackRecipe:
        """Of the recipes that were played within ``budget``."""
        bandit, pulls = self._bandit(), list(self._pulls(queries, 0, budget, _TIE))
        if not pulls:
            raise InputError(f"none of the search's first {budget} tasks gave the attack an opening")
        for arm, reward in pulls:
            bandit.observe(arm, reward)
        return self._recipe(max((arm for arm, _ in pulls), key=bandit.means().__getitem__))


def _named(notify: Notify, task: str, total: int | None = None) -> Notify:
    return lambda _, done, own_total, text: notify(task, done, total or own_total, text)
