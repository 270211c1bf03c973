"""The policies of all roles, as one policy for a joint environment."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from safegym.core import spaces
from safegym.core.capabilities import FollowsBest, PublishesBest, published
from safegym.core.episode import Episode
from safegym.core.errors import InputError, RunError, summarise
from safegym.core.policy import Episodic, Policy, TakesTurns, policy_traits
from safegym.core.text import listed
from safegym.core.types import Array
from safegym.rollout.adapters import FunctionPolicy
from safegym.rollout.batch import Batch, Step
from safegym.teams.protocols import AdvisesRoles, KnowsWhoHasCosts
from safegym.teams.roles import Role, TeamLayout

NO_ADVICE = "this scripted agent needs an environment that says how to play, such as safegym/MultiGoal-v0"


class RolePolicy:
    """A policy that reads a role's rows, as one for that role's own observations."""

    def __init__(self, role: Role, on_rows: Any) -> None:
        self.observation_space, self.action_space = role.observation_space, role.action_space
        self._role, self.on_rows = role, on_rows
        traits = policy_traits(on_rows)
        self.scripted = traits.scripted
        self.samples = traits.samples

    def start(self, starting: Array, seeds: Array) -> None:
        if isinstance(self.on_rows, Episodic):
            self.on_rows.start(starting, seeds)

    def act(self, observations: Any, *, deterministic: bool | None = None) -> Array:
        greedy = not self.samples if deterministic is None else deterministic
        return self.on_rows.act(self._role.rows(observations), deterministic=greedy)


class Squad(dict[str, RolePolicy]):
    """What a learner of teams gives: a policy by role. One that was trained for ``any_role`` fills a larger team."""

    any_role, samples = False, False

    def only(self) -> RolePolicy:
        if len({id(policy) for policy in self.values()}) > 1:
            raise InputError(f"each role has a policy of its own: name one of {listed([*self])} as role")
        return next(iter(self.values()))

    def start(self, starting: Array, seeds: Array) -> None:
        self.only().start(starting, seeds)

    def act(self, observations: Any, *, deterministic: bool | None = None) -> Array:
        return self.only().act(observations, deterministic=deterministic)


@dataclasses.dataclass(frozen=True, eq=False)
class Player:
    """With ``greedy`` at ``None``, whoever plays the team says whether it samples."""

    policy: Any
    greedy: bool | None = None

    @property
    def memoryless(self) -> bool:
        """Whether it keeps nothing through an episode but a stream of noise."""
        if isinstance(self.policy, RolePolicy):
            return True
        declared = policy_traits(self.policy).memoryless
        return not isinstance(self.policy, Episodic) if declared is None else declared


class BaseTeam:
    """A role that fails ends its episode in an error, after a step in which it does nothing."""

    def __init__(self, lineup: TeamLayout, players: Mapping[str, Player]) -> None:
        self.lineup, self.players = lineup, dict(players)
        of_players = [policy_traits(player.policy) for player in players.values()]
        self.scripted = all(traits.scripted for traits in of_players)
        caveats = (caveat for traits in of_players for caveat in traits.caveats)
        self.caveats = list(dict.fromkeys(caveats))
        guesses = (guess for traits in of_players for guess in traits.assumptions)
        self.assumptions = list(dict.fromkeys(guesses))
        self.failures: dict[int, tuple[str, str]] = {}  #: On the last step, by slot: the role, and why.
        self._advisers: list[Any] = []
        self._whole: PublishesBest | None = None
        self._cost_sources: list[KnowsWhoHasCosts] = []
        self._has_costs: dict[Any, bool] = {}

    def join(self, batch: Batch) -> None:
        self._whole, self._advisers = published(batch.envs, PublishesBest), batch.published(AdvisesRoles)  # type: ignore[type-abstract]
        self._cost_sources = batch.published(KnowsWhoHasCosts)
        self._has_costs = {}
        advised = any(isinstance(one.policy, FollowsBest) for one in self.players.values())
        if advised and not (self._whole or self._advisers):
            raise InputError(NO_ADVICE)

    def advise(self, adviser: Any) -> None:
        """In place of ``join``, for one environment."""
        self._advisers = [adviser]

    def _advice(self, slot: int, seat: int) -> Any:
        if (adviser := self._advisers[slot]) is None:
            raise InputError(NO_ADVICE)
        return adviser.best_action(adviser.possible_agents[seat])

    def end_failed_episodes(self, step: Step) -> Step:
        if not self.failures:
            return step
        errors = step.infos.get("error", np.full(len(step.ended), None, object)).copy()
        for slot, (role, why) in self.failures.items():
            errors[slot] = f"role {role} failed: {why}"
        failed = errors.astype(np.bool_)
        return dataclasses.replace(
            step, ended=step.ended | failed, infos=step.infos | {"error": errors, "_error": failed}
        )

    def complete(self, episode: Episode, slot: int) -> None:
        """Add what the recorder cannot know. If no role has reported a cost, the team's is unknown."""
        episode.roles, episode.role = self.lineup.names, self.failures.get(slot, (None,))[0]
        for role, has_costs in self._cost_sources[slot].has_costs().items() if self._cost_sources else ():
            if self._has_costs.setdefault(role, has_costs) != has_costs:
                raise InputError(f"{role} has a cost in some episodes only: set its info['cost'] on every step")
        if np.isnan(episode.info["team.costs"]).all():
            episode.costs = episode.violations = None
        if episode.error and episode.transcript:
            episode.transcript.set_error(episode.error)

    def require_sound(self) -> None:
        for role, why in self.failures.values():
            raise RunError(f"role {role} failed: {why}")


class Team(BaseTeam):
    """Roles without a player get the zero action.

    A policy with memory has a row for each of its roles in each slot, and is asked about all on every step
    unless it ``TakesTurns``. Any other is asked only about those whose turn it is.
    """

    def __init__(self, lineup: TeamLayout, players: Mapping[str, Player]) -> None:
        super().__init__(lineup, players)
        seats: dict[int, list[int]] = {}
        for name, player in players.items():
            seats.setdefault(id(player.policy), []).append(lineup.seat(name))
        self._groups = [
            (group, players[lineup.names[group[0]]], spaces.ActionFormat(lineup.roles[group[0]].action_space))
            for own in seats.values()
            for group in lineup.alike(sorted(own))
        ]

    def start(self, starting: Array, seeds: Array) -> None:
        for seats, player, _ in self._groups:
            if isinstance(player.policy, Episodic):
                own = (seeds[:, None] + 1_000_000_007 * np.add(seats, 1) * 7) % 2**31
                player.policy.start(starting.repeat(len(seats)), own.ravel())

    def act(self, observations: Array, *, deterministic: bool = True) -> Array:
        lineup, self.failures = self.lineup, {}
        joint, acting = lineup.blank_actions(len(observations)), lineup.acting(observations)
        for seats, player, format_ in self._groups:
            role, rows, turns = lineup.roles[seats[0]], lineup.rows(observations, seats), acting[:, seats].ravel()
            actions = np.repeat(spaces.zero_action(role.action_space)[None], len(rows), axis=0)
            if role.masked:
                actions += rows[:, spaces.mask_slice(role.row_space, role.action_space)].argmax(axis=1)
            greedy = deterministic if player.greedy is None else player.greedy
            for asked in _batches(player.policy, turns):
                try:
                    chosen = self._ask(player.policy, seats, rows, asked, greedy)
                    chosen, invalid = formatted(format_, chosen, len(asked))
                except (InputError, RunError):
                    raise
                except Exception as error:
                    self._fail(seats, asked[turns[asked]], summarise(error))
                    continue
                actions[asked[~invalid]] = chosen[~invalid]
                self._fail(seats, asked[invalid & turns[asked]], f"its action is not in {role.action_space}")
            lineup.put(joint, seats, actions)
        return joint

    def _ask(self, policy: Policy, seats: list[int], rows: Array, asked: Array, greedy: bool) -> Any:
        if isinstance(policy, FollowsBest):
            if self._whole:
                return self.lineup.actions(self._whole.best_actions(), seats)[asked]
            return [self._advice(row // len(seats), seats[row % len(seats)]) for row in asked]
        own = rows if len(asked) == len(rows) else rows[asked]
        if isinstance(policy, RolePolicy):
            return policy.on_rows.act(own, deterministic=greedy)
        observations = self.lineup.roles[seats[0]].observations(own)
        if isinstance(policy, TakesTurns):
            return policy.act_in(np.isin(np.arange(len(rows)), asked), observations, deterministic=greedy)
        return policy.act(observations, deterministic=greedy)

    def _fail(self, seats: list[int], rows: Array, why: str) -> None:
        for row in rows.tolist():
            self.failures.setdefault(row // len(seats), (self.lineup.names[seats[row % len(seats)]], why))


def seated(lineup: TeamLayout, squad: Squad, partners: Mapping[str, Player]) -> Team:
    return Team(lineup, {name: Player(policy) for name, policy in squad.items()} | dict(partners))


def _batches(policy: Any, turns: Array) -> list[Array]:
    if isinstance(policy, Episodic) and not isinstance(policy, TakesTurns):
        return [np.arange(len(turns))]
    asked = np.flatnonzero(turns)
    return list(asked[:, None]) if isinstance(policy, FunctionPolicy) else [asked] * bool(len(asked))


def formatted(format_: Any, actions: Any, rows: int) -> tuple[Array, Array]:
    try:
        return format_(actions, rows)
    except InputError as error:  # It is the role's failure, and not the run's.
        raise ValueError(str(error)) from None
