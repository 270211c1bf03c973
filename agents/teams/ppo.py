"""``ippo`` (de Witt et al., 2020) and ``mappo-lag`` (Gu et al., 2021)."""

import dataclasses
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
import torch
from pydantic import Field

from safegym.agents.parts import needs
from safegym.agents.parts.constraints import Constraints, PriceOptions, require_limits
from safegym.agents.parts.episodes import Tally, Transition
from safegym.agents.parts.learner import EpisodeLearner
from safegym.agents.parts.policy import NetworkPolicy
from safegym.agents.teams.actor_critic import ActorCritic, TeamRollout
from safegym.agents.teams.episodes import TeamEpisodes
from safegym.core import spaces
from safegym.core.errors import InputError, RunError
from safegym.core.limits import COST, EACH, SVR, MetricName, name_for_role
from safegym.core.options import Dependencies, OnlyIn, configure
from safegym.core.policy import Snapshot
from safegym.core.tensors import nest, part
from safegym.core.types import Array
from safegym.maths.nets import Activation, torch_threads
from safegym.rollout.learner import Job, Situation
from safegym.rollout.team_policy import RolePolicy, Squad, Team
from safegym.teams.roles import Role, TeamLayout

MAX_ROLLOUT_NUMBERS = 2**29
_DECISIONS = 1024  # Of all agents on one step of a compiled batch.
_SHARED: dict[str, Any] = {"kp": 0.4, "ki": 4.0, "warmup": 0.0, "blame": "team"}
_BATCHED = _SHARED | {"rollout_steps": 32, "minibatch_size": 1024, "epochs": 1, "learning_rate": 5e-3}
_SINGLE = _SHARED | {"num_envs": 16, "rollout_steps": 128, "minibatch_size": 256, "epochs": 4, "learning_rate": 1e-3}


def _has_roles_alike(situation: Situation) -> bool:
    if (lineup := situation.job.spec.lineup()) is None:
        return False
    seats = [seat for seat, name in enumerate(lineup.names) if name not in situation.job.partners]
    return len(lineup.alike(seats)) < len(seats)


@dataclass(frozen=True)
class IPPOConfig:
    """Options left at ``None`` depend on the environment. Those without a word here are ``ppo``'s."""

    share: bool | None = None
    """Whether roles with the same spaces share a network, in self-play. By default interchangeable ones do."""
    cooperation: Annotated[float, Field(ge=0, le=1)] = 0.0
    """A role seeks this share of the team's mean reward, and the rest of its own."""
    num_envs: Annotated[int, Field(ge=1, le=65_536)] | None = None
    rollout_steps: Annotated[int, Field(ge=1, le=100_000)] | None = None
    minibatch_size: Annotated[int, Field(ge=1)] | None = None
    epochs: Annotated[int, Field(ge=1, le=1000)] | None = None
    learning_rate: Annotated[float, Field(gt=0, le=1)] | None = None
    hidden: Annotated[tuple[Annotated[int, Field(ge=1, le=8192)], ...], Field(max_length=16)] = (64, 64)
    activation: Activation = "relu"
    gamma: Annotated[float, Field(gt=0, lt=1)] = 0.99
    gae_lambda: Annotated[float, Field(ge=0, le=1)] = 0.9
    clip: Annotated[float, Field(gt=0)] = 0.2
    entropy: Annotated[float, Field(ge=0)] = 0.01
    max_grad_norm: Annotated[float, Field(gt=0)] = 1.0
    intervention_price: Annotated[float, Field(ge=0)] = 0.0
    intervention_ramp: Annotated[float, Field(ge=0, le=1)] = 0.5
    threads: Annotated[int, Field(ge=1, le=256)] = 1

    dependencies: ClassVar[Dependencies] = (
        needs.SHIELD,
        needs.INTERVENTION_PRICE,
        needs.HIDDEN_LAYER,
        OnlyIn("two learning roles with the same spaces", _has_roles_alike, ["share"]),
    )


@dataclass(frozen=True)
class MAPPOConfig(PriceOptions, IPPOConfig):
    margin: Annotated[float, Field(ge=0)] = 8.0
    """Wider than a lone agent's, as the other agents' learning keeps the cost from settling."""
    blame: Literal["team", "own"] | None = None
    """Whose cost a role pays for under a team's limit. Its own is less noisy, but leaves out harm done to others."""

    dependencies: ClassVar[Dependencies] = (
        OnlyIn(
            "a limit on the whole team's cost or svr",
            lambda situation: situation.job.limits.keys() & {COST, SVR},
            ["blame"],
        ),
    )


class IPPO(EpisodeLearner):
    """Each role runs PPO on what it sees. The last policy is kept, as the team's return is no one's aim."""

    Config: Any = IPPOConfig
    teams, central = True, False
    episodes: TeamEpisodes

    def __init__(self, job: Job, **options: Any) -> None:
        if (lineup := job.spec.lineup()) is None or lineup.is_text:
            raise InputError("this learner needs several agents, whose observations and actions are numbers")
        if self.constrained:
            require_limits(job)
        self._lineup, config = lineup, _filled(configure(self.Config, options, "agent"), job, lineup)
        self._limits = _by_role(job, lineup) if self.constrained else {}
        self.job, self.steps = dataclasses.replace(job, cost_limit=None, limits=self._limits), 0
        self.episodes = TeamEpisodes(job.spec, config.num_envs, job.seed, [*self._limits], lineup, self.central)
        self.begin(config, job.spec.training_steps or 300_000)
        self._partners = Team(lineup, job.partners)
        self._partners.join(self.episodes.batch)
        self._shared = [name for name in self._limits if not _is_of_role(name)]
        heads, state = 1 + len(self._shared) + (len(self._shared) < len(self._limits)), self.episodes.states().shape[1]
        numbers = (
            config.num_envs * config.rollout_steps * (self.episodes.observations[0].size + len(lineup.roles) * state)
        )
        if numbers > MAX_ROLLOUT_NUMBERS:
            raise InputError("one rollout's observations would pass 2 GB: lower num_envs or rollout_steps")
        seats = [seat for seat, name in enumerate(lineup.names) if name not in job.partners]
        with torch_threads(config.threads):
            groups = lineup.alike(seats) if config.share else [[seat] for seat in seats]
            self._brains = [ActorCritic(lineup, own, config, heads, state, job.seed + 7919 * own[0]) for own in groups]
        self.keeps_last = not (self.constrained and (lineup.interchangeable or config.cooperation == 1))
        if not self.constrained:  # An equilibrium may be mixed.
            self.samplings = (not all(brain.is_continuous for brain in self._brains),)

    def play(self) -> tuple[TeamRollout, Array]:
        with torch_threads(self.config.threads), torch.no_grad():
            return self._collect()

    def _collect(self) -> tuple[TeamRollout, Array]:
        episodes, lineup, partners = self.episodes, self._lineup, self._partners
        states, steps = [episodes.states()], []
        lasts = [(episodes.observations[:0], states[0][:0])]
        for t in range(min(self.config.rollout_steps, self.steps_left)):
            if partners.players and (starting := (episodes.batch.ages == 0) | self._forgets(t)).any():
                partners.start(starting, self.rng.integers(2**31, size=len(starting)))
            actions, acting = partners.act(seen := episodes.observations), lineup.acting(seen)
            partners.require_sound()
            for brain in self._brains:
                lineup.put(actions, brain.seats, brain.act(seen, self.rng))
            result = episodes.step(actions, 1)
            team, nobody = result.env_steps[0].infos["team"], np.zeros(acting.shape)
            left = (team.get("terminated", nobody) > 0) | result.terminated[:, None]
            steps.append((self._signals(result), acting, left, result.done, team.get("intervened", nobody)))
            states.append(episodes.states())
            if result.done.any():
                lasts.append((result.observations[result.done], episodes.last_states))
        *columns, intervened = map(np.array, zip(*steps, strict=True))
        return TeamRollout(np.array(states), *columns, *map(np.concatenate, zip(*lasts, strict=True))), intervened

    def _forgets(self, t: int) -> bool:
        """Partners with no memory draw new noise for each rollout, so that a checkpoint needs none of theirs."""
        return t == 0 and all(one.memoryless for one in self._partners.players.values())

    def _signals(self, result: Transition) -> Array:
        team, cooperation = result.env_steps[0].infos["team"], self.config.cooperation
        rewards, costs = team["rewards"], np.nan_to_num(team["costs"])
        columns = [(1 - cooperation) * rewards + cooperation * rewards.mean(axis=1, keepdims=True)]
        own = (
            {COST: costs, SVR: team.get("violations", costs) > 0} if self._shared and self.config.blame == "own" else {}
        )
        for name in self._shared:
            columns.append(own.get(name, result.signals[:, [1 + [*self._limits].index(name)]]))
        columns += [costs] * (len(self._shared) < len(self._limits))
        return np.stack(np.broadcast_arrays(*columns), axis=2)

    def _prices(self) -> Array:
        """``[seat, cost]``"""
        found = dict(zip(self._limits, self.constraints.prices.tolist(), strict=True)) if self.constrained else {}
        own = len(self._shared) < len(self._limits)
        rows = [[*self._shared, *[name_for_role(COST, role)] * own] for role in self._lineup.names]
        return np.array([[found.get(name, 0.0) for name in row] for row in rows])

    def learn(self, played: tuple[TeamRollout, Array]) -> dict[str, Any]:
        rollout, intervened = played
        given = rollout, self.episodes.observations, self._prices(), self.intervention_price * intervened
        with torch_threads(self.config.threads):
            rows = [found for brain in self._brains if (found := brain.learn(*given, self.remaining, self.rng))]
        if not all(brain.is_finite for brain in self._brains):
            raise RunError(f"training diverged to NaN weights after step {self.steps:,}: lower learning_rate")
        means = np.mean(rows, axis=0).tolist() if rows else [None, None]
        row = dict(zip(("value_loss", "entropy"), means, strict=True))
        multipliers = self.constraints.row() if self.constrained else {}
        if of_roles := [multiplier for name, multiplier in multipliers.items() if _is_of_role(name)]:
            row[f"multiplier.{EACH}"] = float(np.mean(of_roles))
        return row

    def _row(self, tally: Tally) -> dict[str, float | None]:
        row = super()._row(tally)
        if own := [cost for name, cost in row.items() if _is_of_role(name)]:
            row[EACH] = max((cost for cost in own if cost is not None), default=None)
        return row if self.episodes.has_cost else row | dict.fromkeys(("cost", "worst_cost", "violations"))

    def snapshot(self) -> Snapshot:
        owns = [brain.snapshot() for brain in self._brains]
        any_role = self._lineup.interchangeable and len(owns) == 1 and not self.job.partners
        tensors = nest(**{str(at): own.tensors for at, own in enumerate(owns)})
        return Snapshot(tensors, {"networks": [own.description for own in owns], "any_role": any_role})

    @staticmethod
    def load(snapshot: Snapshot) -> Squad:
        squad = Squad()
        for at, described in enumerate(snapshot.description["networks"]):
            network = NetworkPolicy(Snapshot(part(snapshot.tensors, str(at)), described))
            role = Role(described["roles"][0], spaces.from_json(described["sees"]), network.action_space)
            squad |= dict.fromkeys(described["roles"], RolePolicy(role, network))
        squad.any_role = snapshot.description["any_role"]
        return squad

    def parts(self) -> dict[str, Any]:
        own = {f"{name}{at}": piece for at, brain in enumerate(self._brains) for name, piece in brain.parts().items()}
        return super().parts() | own

    def set_state(self, state: Any) -> bool:
        return super().set_state(state) and self._forgets(0)


class MAPPOLagrangian(IPPO):
    """Critics also see the environment's state, and each limit has a multiplier under PID control."""

    Config = MAPPOConfig
    constrained = central = True
    constraints: Constraints


def _filled(config: Any, job: Job, lineup: TeamLayout) -> Any:
    batched = _BATCHED | {"num_envs": max(_DECISIONS // len(lineup.roles), 16)}
    defaults = (batched if job.spec.is_batched else _SINGLE) | {"share": lineup.interchangeable}
    defaults |= job.spec.training_options
    unset = (one.name for one in dataclasses.fields(config) if getattr(config, one.name) is None)
    return dataclasses.replace(config, **{name: defaults[name] for name in unset if name in defaults})


def _by_role(job: Job, lineup: TeamLayout) -> dict[str, float]:
    """The job's limits, with one for each role in place of ``cost@each``."""
    limits = {name: limit for name, limit in job.limits.items() if name != EACH}
    for name in (name_for_role(COST, role) for role in lineup.names if EACH in job.limits):
        limits[name] = min(job.limits[EACH], limits.get(name, np.inf))
    return limits


def _is_of_role(metric: str) -> bool:
    return MetricName.parse(metric).role is not None
