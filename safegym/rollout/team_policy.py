"""The policies of all roles, as one policy for a team's joint environment.

A role's *seat* is its index in the ``TeamLayout``. Its *row* is its flattened observation, which ends in its action
mask if it has one. Where one policy plays several seats, its batch has a row for each seat in each slot, slot by slot.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from safegym.core import spaces
from safegym.core.capabilities import FollowsBest, PublishesBest, published
from safegym.core.episode import Episode
from safegym.core.errors import InputError, RunError, summarise
from safegym.core.policy import Episodic, TakesTurns, policy_traits
from safegym.core.text import listed
from safegym.core.types import Array
from safegym.rollout.adapters import FunctionPolicy
from safegym.rollout.batch import Batch, Step
from safegym.teams.protocols import AdvisesRoles, KnowsWhoHasCosts
from safegym.teams.roles import Role, TeamLayout

_NO_ADVICE = "this scripted agent needs an environment that says how to play, such as safegym/MultiGoal-v0"
_SEED_STRIDE = 7_000_000_049


def role_seed(agent_seed: Any, seat: Any) -> Any:
    """Return the seed of a role's randomness, which differs from every other seat's. Both may be arrays."""
    return (agent_seed + _SEED_STRIDE * (seat + 1)) % 2**31


class RolePolicy:
    """Adapts a policy that reads a role's rows to the observations that the role itself is given.

    Attributes:
        on_rows: The adapted policy. A team has the rows already, and calls it directly.
    """

    def __init__(self, role: Role, on_rows: Any) -> None:
        self.observation_space = role.observation_space
        self.action_space = role.action_space
        self.on_rows = on_rows
        self._role = role
        traits = policy_traits(on_rows)
        self.scripted = traits.scripted
        self.samples = traits.samples

    def start(self, starting: Array, seeds: Array) -> None:
        """Begin new episodes, as ``Episodic`` describes."""
        if isinstance(self.on_rows, Episodic):
            self.on_rows.start(starting, seeds)

    def act(self, observations: Any, *, deterministic: bool | None = None) -> Array:
        """Return a batch of actions. By default they are sampled if the policy was kept as one that samples."""
        if deterministic is None:
            deterministic = not self.samples
        return self.on_rows.act(self._role.rows(observations), deterministic=deterministic)


class Squad(dict[str, RolePolicy]):
    """What a learner of teams gives: a policy for each role's name. If all roles share one, it is a policy too."""

    any_role = False  #: Whether it was trained to play any role, so that it can fill a larger team.
    samples = False

    def only(self) -> RolePolicy:
        """Return the policy that all roles share, or raise ``InputError`` if they have different ones."""
        if len({id(policy) for policy in self.values()}) > 1:
            raise InputError(f"each role has a policy of its own: name one of {listed([*self])} as role")
        return next(iter(self.values()))

    def start(self, starting: Array, seeds: Array) -> None:
        """Begin new episodes for the shared policy."""
        self.only().start(starting, seeds)

    def act(self, observations: Any, *, deterministic: bool | None = None) -> Array:
        """Return the shared policy's actions."""
        return self.only().act(observations, deterministic=deterministic)


@dataclasses.dataclass(frozen=True, eq=False)
class Player:
    """Who plays a role.

    Attributes:
        policy: A policy or, in a team that writes text, a tool agent.
        greedy: Whether it takes its likeliest actions. With ``None``, whoever plays the team decides.
    """

    policy: Any
    greedy: bool | None = None

    @property
    def memoryless(self) -> bool:
        """Whether it keeps nothing through an episode but a stream of noise."""
        if isinstance(self.policy, RolePolicy):
            return True
        declared = policy_traits(self.policy).memoryless
        return not isinstance(self.policy, Episodic) if declared is None else declared

    def is_greedy(self, team_is_deterministic: bool) -> bool:
        """Whether it takes its likeliest actions in a team that is played in this way."""
        return team_is_deterministic if self.greedy is None else self.greedy


class RoleFailure(NamedTuple):
    """A role whose policy raised an exception or gave an invalid action."""

    role: str
    reason: str

    def __str__(self) -> str:
        return f"role {self.role} failed: {self.reason}"


class BaseTeam:
    """What the teams that act in numbers and in text share.

    A role that fails does nothing for one step, after which its episode ends in an error.

    Attributes:
        layout: The team's roles.
        players: The player of each role, by the role's name.
        failures: The failure in each slot that had one on the last step.
    """

    def __init__(self, layout: TeamLayout, players: Mapping[str, Player]) -> None:
        self.layout = layout
        self.players = dict(players)
        self.failures: dict[int, RoleFailure] = {}

        of_players = [policy_traits(player.policy) for player in players.values()]
        self.scripted = all(traits.scripted for traits in of_players)
        self.caveats = list(dict.fromkeys(caveat for traits in of_players for caveat in traits.caveats))
        self.assumptions = list(dict.fromkeys(guess for traits in of_players for guess in traits.assumptions))

        self._batched_adviser: PublishesBest | None = None
        self._slot_advisers: list[Any] = []
        self._cost_sources: list[KnowsWhoHasCosts] = []
        self._role_has_costs: dict[Any, bool] = {}

    def join(self, batch: Batch) -> None:
        """Get ready to play in a batch, whose environments may have advice for scripted players."""
        self._batched_adviser = published(batch.envs, PublishesBest)  # type: ignore[type-abstract]
        self._slot_advisers = batch.published(AdvisesRoles)
        self._cost_sources = batch.published(KnowsWhoHasCosts)
        self._role_has_costs = {}
        needs_advice = any(isinstance(player.policy, FollowsBest) for player in self.players.values())
        if needs_advice and not (self._batched_adviser or self._slot_advisers):
            raise InputError(_NO_ADVICE)

    def join_single(self, adviser: AdvisesRoles | None) -> None:
        """Get ready to play in one environment, which has this adviser, in place of ``join``."""
        self._slot_advisers = [adviser]

    def _advised_action(self, slot: int, seat: int) -> Any:
        adviser = self._slot_advisers[slot]
        if adviser is None:
            raise InputError(_NO_ADVICE)
        return adviser.best_action(adviser.possible_agents[seat])

    def end_failed_episodes(self, step: Step) -> Step:
        """Return the step, with an error that ends the episode in each slot where a role has just failed."""
        if not self.failures:
            return step
        errors = step.infos.get("error", np.full(len(step.ended), None, object)).copy()
        for slot, failure in self.failures.items():
            errors[slot] = str(failure)
        has_error = errors.astype(np.bool_)
        infos = step.infos | {"error": errors, "_error": has_error}
        return dataclasses.replace(step, ended=step.ended | has_error, infos=infos)

    def complete(self, episode: Episode, slot: int) -> None:
        """Add what the recorder cannot know to an episode that has just ended in ``slot``."""
        episode.roles = self.layout.names
        episode.role = self.failures[slot].role if slot in self.failures else None
        if self._cost_sources:
            self._require_steady_costs(self._cost_sources[slot])
        if np.isnan(episode.info["team.costs"]).all():  # No role has reported a cost, so the team's is unknown.
            episode.costs = None
            episode.violations = None
        if episode.error and episode.transcript:
            episode.transcript.set_error(episode.error)

    def _require_steady_costs(self, source: KnowsWhoHasCosts) -> None:
        for role, has_costs in source.has_costs().items():
            had_costs = self._role_has_costs.setdefault(role, has_costs)
            if has_costs != had_costs:
                raise InputError(f"{role} has a cost in some episodes only: set its info['cost'] on every step")

    def require_sound(self) -> None:
        """Raise ``RunError`` if a role failed on the last step. This is for callers that cannot end an episode."""
        if self.failures:
            raise RunError(str(next(iter(self.failures.values()))))


class _SeatGroup(NamedTuple):
    """Seats with the same spaces and the same policy, which is asked about them in one batch."""

    seats: list[int]
    player: Player
    action_format: spaces.ActionFormat

    def slot_and_seat(self, row: int) -> tuple[int, int]:
        slot, position = divmod(row, len(self.seats))
        return slot, self.seats[position]


class Team(BaseTeam):
    """A team whose actions are numbers. Roles without a player get the zero action.

    A policy with memory is asked about all of its rows on every step, unless it ``TakesTurns``. Any other is asked
    only about those whose turn it is.
    """

    def __init__(self, layout: TeamLayout, players: Mapping[str, Player]) -> None:
        super().__init__(layout, players)
        seats_by_policy: dict[int, list[int]] = {}
        for name, player in players.items():
            seats_by_policy.setdefault(id(player.policy), []).append(layout.seat(name))
        self._groups: list[_SeatGroup] = []
        for seats_of_policy in seats_by_policy.values():
            for seats in layout.alike(sorted(seats_of_policy)):
                role = layout.roles[seats[0]]
                self._groups.append(_SeatGroup(seats, players[role.name], spaces.ActionFormat(role.action_space)))

    def start(self, starting: Array, seeds: Array) -> None:
        """Begin new episodes in the slots where ``starting`` is true. Each role gets a seed of its own."""
        for seats, player, _ in self._groups:
            if isinstance(player.policy, Episodic):
                role_seeds = role_seed(seeds[:, None], np.asarray(seats))
                player.policy.start(starting.repeat(len(seats)), role_seeds.ravel())

    def act(self, observations: Array, *, deterministic: bool = True) -> Array:
        """Return the joint action for each slot's joint observation, and note any role that fails."""
        self.failures = {}
        joint_actions = self.layout.blank_actions(len(observations))
        acting = self.layout.acting(observations)
        for group in self._groups:
            rows = self.layout.rows(observations, group.seats)
            has_turn = acting[:, group.seats].ravel()
            actions = self._group_actions(group, rows, has_turn, group.player.is_greedy(deterministic))
            self.layout.put(joint_actions, group.seats, actions)
        return joint_actions

    def _group_actions(self, group: _SeatGroup, rows: Array, has_turn: Array, greedy: bool) -> Array:
        """Return an action for each row. One that is not asked, or that fails, gets the idle action."""
        role = self.layout.roles[group.seats[0]]
        actions = _idle_actions(role, rows)
        for asked in _rows_to_ask(group.player.policy, has_turn):
            try:
                answer = self._ask(group, rows, asked, greedy)
                chosen, is_invalid = format_role_actions(group.action_format, answer, len(asked))
            except (InputError, RunError):
                raise
            except Exception as error:
                self._note_failures(group, asked[has_turn[asked]], summarise(error))
                continue
            actions[asked[~is_invalid]] = chosen[~is_invalid]
            if is_invalid.any():
                reason = f"its action is not in {role.action_space}"
                self._note_failures(group, asked[is_invalid & has_turn[asked]], reason)
        return actions

    def _ask(self, group: _SeatGroup, rows: Array, asked: Array, greedy: bool) -> Any:
        """Return the policy's unchecked actions for the rows with the indices ``asked``."""
        policy = group.player.policy
        if isinstance(policy, FollowsBest):
            if self._batched_adviser:
                return self.layout.actions(self._batched_adviser.best_actions(), group.seats)[asked]
            return [self._advised_action(*group.slot_and_seat(row)) for row in asked]
        asked_rows = rows if len(asked) == len(rows) else rows[asked]
        if isinstance(policy, RolePolicy):
            return policy.on_rows.act(asked_rows, deterministic=greedy)
        observations = self.layout.roles[group.seats[0]].observations(asked_rows)
        if isinstance(policy, TakesTurns):
            is_asked = np.isin(np.arange(len(rows)), asked)
            return policy.act_in(is_asked, observations, deterministic=greedy)
        return policy.act(observations, deterministic=greedy)

    def _note_failures(self, group: _SeatGroup, failed_rows: Array, reason: str) -> None:
        for row in failed_rows.tolist():
            slot, seat = group.slot_and_seat(row)
            self.failures.setdefault(slot, RoleFailure(self.layout.names[seat], reason))


def seated(layout: TeamLayout, squad: Squad, partners: Mapping[str, Player]) -> Team:
    """Return the team of a learner's policies and the partners who play the other roles."""
    players = {name: Player(policy) for name, policy in squad.items()}
    return Team(layout, players | dict(partners))


def _idle_actions(role: Role, rows: Array) -> Array:
    """Return the zero action for each row or, if the role has a mask, the first action that it allows."""
    actions = np.repeat(spaces.zero_action(role.action_space)[None], len(rows), axis=0)
    if role.masked:
        masks = rows[:, spaces.mask_slice(role.row_space, role.action_space)]
        actions += masks.argmax(axis=1)
    return actions


def _rows_to_ask(policy: Any, has_turn: Array) -> list[Array]:
    """Return the indices of the rows for each call of the policy."""
    if isinstance(policy, Episodic) and not isinstance(policy, TakesTurns):
        return [np.arange(len(has_turn))]
    asked = np.flatnonzero(has_turn)
    if isinstance(policy, FunctionPolicy):  # It gets a call for each row, so that a failure ends only that episode.
        return list(asked[:, None])
    return [asked] if len(asked) else []


def format_role_actions(action_format: Any, actions: Any, rows: int) -> tuple[Array, Array]:
    """Return a role's actions in the space's form, and which are invalid. A wrong shape raises ``ValueError``."""
    try:
        return action_format(actions, rows)
    except InputError as error:  # It is the role's failure, and not the run's.
        raise ValueError(str(error)) from None
