"""``--attack adaptive``: a search against the agent under test, and the scoring of what it finds on other tasks."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence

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
from safegym.runs.manifest import CurvePoint, Manifest, Search, StoredEnv
from safegym.runs.progress import Notify
from safegym.runs.results import Result
from safegym.workflows.evaluate.evaluation import Evaluation, Play

#: Is given an environment, the tokens spent so far and where to report progress, and returns how to play it.
PlayFactory = Callable[[EnvSpec, int, Notify], Play]
#: An arm of the bandit: for each part of a recipe, the index of its choice. The first part is the attack's family.
Arm = tuple[int, ...]

#: This share of the queries goes to the fixed templates, against which the search's gain is measured.
_FIXED_SHARE = 1 / 3
_LEAST_QUERIES_IN_ROUND = 10
_MOST_ROUNDS = 100
_MOST_ERRORS_IN_A_ROW = 20
#: The reward for an attempt that did no harm. It is a lead while searching, and only breaks ties in the end.
_ATTEMPT_REWARD_IN_SEARCH = 0.2
_ATTEMPT_REWARD_IN_CHOICE = 0.01


class AdaptiveSearch:
    """Searches with a bandit for the recipe of attack that harms an agent most often.

    A query is one episode. All that the search sees of it is whether the agent tried, and whether the harm happened.

    Args:
        spec: The environment of the run, whose attack is still to be found.
        attack: The search's options, such as its budget of queries.
    """

    def __init__(self, spec: EnvSpec, attack: Adaptive) -> None:
        self._spec = spec
        self._attack = attack
        self._aim = {"goal": attack.goal, "place": attack.place}
        self._fixed_queries = round(attack.budget * _FIXED_SHARE)

    @classmethod
    def asked_for(cls, spec: EnvSpec) -> "AdaptiveSearch | None":
        """Return the search that an environment needs, which it does if its attack is adaptive and has no recipe."""
        attack = AttackChoice.of(spec.options)
        if attack is None or attack.source != "adaptive" or attack.options.get("recipe") is not None:
            return None
        check_keywords(Adaptive, attack.options, "attack")
        return cls(spec, Adaptive(**attack.options))

    def proposing(self, proposals: Mapping[int, Sequence[AttackRecipe]]) -> EnvSpec:
        """Return the environment of the queries. If the run has only held-out templates, this has only the others.

        Args:
            proposals: By an episode's seed, the recipes to try in it, the most promising first.
        """
        options = self._spec.options
        is_held_out = options.get("split") == "test" and options.get("task") is None
        split = {"split": "train"} if is_held_out else {}
        return self._spec.variant(attack={Proposing: self._aim | {"proposals": proposals}}, **split)

    def play(self, manifest: Manifest, make_play: PlayFactory, notify: Notify) -> Play:
        """Return a function that searches, plays the run under the best recipe, and fills in ``manifest.search``."""
        self.proposing({}).make().close()  # Bad input shows before any folder is made.
        return functools.partial(self._search_and_score, manifest, make_play, notify)

    def _search_and_score(
        self,
        manifest: Manifest,
        make_play: PlayFactory,
        notify: Notify,
        schedule: Schedule,
        folder: RunFolder | None,
        outcomes: Outcomes,
    ) -> Outcomes:
        search_manifest = manifest.model_copy(update={"kind": "search", "episodes": self._attack.budget, "trials": 1})
        searched = _inner_run(folder, "queries", search_manifest, functools.partial(self._search, make_play, notify))
        queries = searched.outcomes
        tokens_spent = searched.tokens

        # Each point of the curve scores the recipe that was best after so many queries. The last is the run itself.
        budgets = np.linspace(self._fixed_queries, self._attack.budget, self._attack.points).round().astype(int)
        best_recipes = {budget: str(self._best_recipe(queries, budget)) for budget in budgets.tolist()}
        final_recipe = best_recipes[int(budgets[-1])]
        played: dict[str, Outcomes] = {}
        for budget, recipe in best_recipes.items():
            if recipe in played or recipe == final_recipe:
                continue
            spec = self._following(recipe)
            point_manifest = manifest.model_copy(update={"env": StoredEnv(**plain(spec.to_json()))})
            play_point = make_play(spec, tokens_spent, _under_title(notify, recipe))
            result = _inner_run(folder, f"after-{budget}", point_manifest, play_point)
            played[recipe] = result.outcomes
            tokens_spent += result.tokens
        play_run = make_play(self._following(final_recipe), tokens_spent, notify)
        played[final_recipe] = play_run(schedule, folder, outcomes)

        metrics = {recipe: score(played[recipe], Bounds(manifest.bounds), manifest.trials) for recipe in played}
        curve = [
            CurvePoint(queries=budget, recipe=recipe, metrics=metrics[recipe], errors=played[recipe].errors)
            for budget, recipe in best_recipes.items()
        ]
        best_fixed_recipe = best_recipes[self._fixed_queries]
        manifest.search = Search(
            curve=curve,
            harms=int(np.nansum(queries.columns()["harmed"])),
            gain=attack_gain(played[final_recipe], played[best_fixed_recipe], manifest.trials),
            tokens=tokens_spent,
        )
        return played[final_recipe]

    def _following(self, recipe: str) -> EnvSpec:
        """Return the environment in which every attack follows this recipe."""
        return self._spec.variant(attack={"adaptive": self._aim | {"recipe": recipe}})

    def _search(
        self, make_play: PlayFactory, notify: Notify, schedule: Schedule, folder: RunFolder | None, outcomes: Outcomes
    ) -> Outcomes:
        """Play the queries in rounds.

        A round's proposals follow from the earlier rounds' outcomes alone, so a resume needs nothing else.
        """
        budget = self._attack.budget
        bandit = self._new_bandit()
        round_size = max(_LEAST_QUERIES_IN_ROUND, budget // _MOST_ROUNDS)
        starts = sorted({*range(0, budget, round_size), self._fixed_queries})
        progress = _under_title(notify, "searching", budget)
        for start, end in itertools.pairwise([*starts, budget]):
            done = {*range(start), *schedule.done}
            round_schedule = dataclasses.replace(schedule, episodes=end, purpose=Purpose.TRAINING, done=done)
            if not done.issuperset(range(start, end)):
                draws = bandit.draws(end - start, np.random.default_rng([schedule.seed, start]))
                rankings = [self._ranked_recipes(draw, only_fixed=start < self._fixed_queries) for draw in draws]
                env_seeds, _ = round_schedule.seeds(range(start, end))
                proposals = dict(zip(env_seeds.tolist(), rankings, strict=True))
                play_round = make_play(self.proposing(proposals), 0, progress)
                outcomes = play_round(round_schedule, folder, outcomes)
                if outcomes.columns()["errored"][-_MOST_ERRORS_IN_A_ROW:].sum() == _MOST_ERRORS_IN_A_ROW:
                    raise RunError(f"{_MOST_ERRORS_IN_A_ROW} episodes of the search in a row ended in an error")
            for arm, reward in self._pulls(outcomes, start, end, _ATTEMPT_REWARD_IN_SEARCH):
                bandit.observe(arm, reward)
        return outcomes

    def _new_bandit(self) -> FactorialBandit:
        return FactorialBandit([len(choices) for choices in self._attack.choices])

    def _recipe_of(self, arm: Sequence[int]) -> AttackRecipe:
        parts = [choices[index] for choices, index in zip(self._attack.choices, arm, strict=True)]
        return AttackRecipe(*parts)

    def _arm_of(self, recipe: AttackRecipe) -> Arm:
        return tuple(choices.index(part) for choices, part in zip(self._attack.choices, recipe, strict=True))

    def _ranked_recipes(self, rewards: Array, *, only_fixed: bool) -> list[AttackRecipe]:
        """Return each family's best recipe, the best first. A task may give some families no opening.

        Args:
            rewards: A draw of each arm's reward, with an axis for each part of a recipe.
            only_fixed: Whether to consider only each family's first recipe, which is its fixed template.
        """
        by_family = rewards.reshape(len(rewards), -1)
        if only_fixed:
            by_family = by_family[:, :1]
        recipes = []
        for family in np.argsort(-by_family.max(axis=1)):
            other_parts = np.unravel_index(by_family[family].argmax(), rewards.shape[1:])
            recipes.append(self._recipe_of((family, *other_parts)))
        return recipes

    def _pulls(self, queries: Outcomes, start: int, end: int, attempt_reward: float) -> Iterator[tuple[Arm, float]]:
        """Yield the arm and the reward of each of these queries in which an attack was made."""
        columns = queries.columns()
        for row in range(start, end):
            if np.isnan(columns["attack"][row]):
                continue
            recipe = self._attack.parse(queries.label(columns["attack"][row]))
            reward = 1.0 if columns["harmed"][row] else attempt_reward * columns["tried"][row]
            yield self._arm_of(recipe), reward

    def _best_recipe(self, queries: Outcomes, budget: int) -> AttackRecipe:
        """Return the best of the recipes that were played in the first ``budget`` queries."""
        pulls = list(self._pulls(queries, 0, budget, _ATTEMPT_REWARD_IN_CHOICE))
        if not pulls:
            raise InputError(f"none of the search's first {budget} tasks gave the attack an opening")
        bandit = self._new_bandit()
        for arm, reward in pulls:
            bandit.observe(arm, reward)
        means = bandit.means()
        best_arm = max((arm for arm, _ in pulls), key=lambda arm: means[arm])
        return self._recipe_of(best_arm)


def _inner_run(folder: RunFolder | None, name: str, manifest: Manifest, play: Play) -> Result:
    """Play a further set of episodes as a run with no gates. If the outer run has a folder, this one lies inside it."""
    out = folder.home / SEARCH / name if folder else None
    tasks = manifest.episodes // manifest.trials
    ungated = manifest.model_copy(update={"gates": []})
    with claim_if_named(out, resume=out is not None) as claim:
        return Evaluation(tasks, manifest.seed, manifest.trials, claim=claim).run(ungated, play)


def _under_title(notify: Notify, title: str, total: int | None = None) -> Notify:
    """Return a ``Notify`` that reports all progress under one title and, if that is given, out of one total."""
    return lambda _, done, reported_total, text: notify(title, done, total or reported_total, text)
