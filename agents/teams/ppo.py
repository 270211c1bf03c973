"""``ippo`` (de Witt et al., 2020) and ``mappo-lag`` (Gu et al., 2021)."""

import dataclasses
from typing import Any

import numpy as np
import torch

from safegym.agents.parts.constraints import Constraints, require_limits
from safegym.agents.parts.episodes import Tally, Transition
from safegym.agents.parts.learner import EpisodeLearner, require_rollout_fits
from safegym.agents.parts.policy import NetworkPolicy
from safegym.agents.teams.actor_critic import ActorCritic, TeamRollout
from safegym.agents.teams.config import DEFAULT_STEPS, IPPOConfig, MAPPOConfig
from safegym.agents.teams.episodes import TeamEpisodes
from safegym.core import spaces
from safegym.core.errors import InputError
from safegym.core.limits import COST, EACH, SVR, MetricName, name_for_role
from safegym.core.options import configure
from safegym.core.policy import Snapshot
from safegym.core.tensors import nest, part
from safegym.core.types import Array, Tensors
from safegym.maths.nets import torch_threads
from safegym.rollout.learner import Job
from safegym.rollout.team_policy import RolePolicy, Squad, Team
from safegym.teams.roles import Role, TeamLayout

_SEED_STRIDE = 7919  # This prime keeps the seeds of one run's networks apart from those of the next run's.


class IPPO(EpisodeLearner):
    """Independent PPO: each role learns from what it sees.

    Roles that are given another agent, the job's ``partners``, are held fixed. The last policy is kept, as the team's
    return is no one's aim.

    Attributes:
        central: Whether the critics also see the environment's global state.
    """

    Config: Any = IPPOConfig
    teams = True
    central = False
    episodes: TeamEpisodes

    def __init__(self, job: Job, **options: Any) -> None:
        layout = job.spec.layout()
        if layout is None or layout.is_text:
            raise InputError("this learner needs several agents, whose observations and actions are numbers")
        if self.constrained:
            require_limits(job)
        self._layout = layout
        config = configure(self.Config, options, "agent").filled(job.spec, layout)

        limits = _limits_by_role(job, layout) if self.constrained else {}
        self._limited_metrics = list(limits)
        self._team_metrics = [metric for metric in limits if not _is_of_role(metric)]
        self._limits_roles = any(_is_of_role(metric) for metric in limits)

        self.job = dataclasses.replace(job, cost_limit=None, limits=limits)
        self.steps = 0
        self.episodes = TeamEpisodes(job.spec, config.num_envs, job.seed, self._limited_metrics, layout, self.central)
        self.plan_training(config, job.spec.training_steps or DEFAULT_STEPS)
        self._partners = Team(layout, job.partners)
        self._partners.join(self.episodes.batch)
        with torch_threads(config.threads):
            self._networks = self._build_networks()

        has_common_aim = layout.interchangeable or config.cooperation == 1
        self.keeps_last = not (self.constrained and has_common_aim)
        if not self.constrained:  # An equilibrium over discrete actions may be mixed, so such a team samples.
            has_discrete_actions = not all(networks.is_continuous for networks in self._networks)
            self.samplings = (has_discrete_actions,)

    def _build_networks(self) -> list[ActorCritic]:
        config = self.config
        layout = self._layout
        state_size = self.episodes.global_states().shape[1]
        numbers_per_step = self.episodes.observations[0].size + len(layout.roles) * state_size
        require_rollout_fits(config.num_envs * config.rollout_steps * numbers_per_step)

        num_signals = 1 + len(self._metrics_paid_by(layout.names[0]))
        learning_seats = [seat for seat, role in enumerate(layout.names) if role not in self.job.partners]
        groups = layout.alike(learning_seats) if config.share else [[seat] for seat in learning_seats]
        return [
            ActorCritic(layout, seats, config, num_signals, state_size, self.job.seed + _SEED_STRIDE * seats[0])
            for seats in groups
        ]

    def _metrics_paid_by(self, role: str) -> list[str]:
        """Return the costs among a role's signals: the team's, and then its own if any role's cost is limited."""
        if self._limits_roles:
            return [*self._team_metrics, name_for_role(COST, role)]
        return self._team_metrics

    def play(self) -> TeamRollout:
        """Collect a rollout of the whole team."""
        with torch_threads(self.config.threads), torch.no_grad():
            return self._collect()

    def _collect(self) -> TeamRollout:
        episodes = self.episodes
        global_states = [episodes.global_states()]
        # These start with an empty array of the right shape, in case no episode ends.
        final_observations = [episodes.observations[:0]]
        final_states = [global_states[0][:0]]
        steps = []
        for t in range(min(self.config.rollout_steps, self.steps_left)):
            self._start_partners(new_rollout=t == 0)
            acting = self._layout.acting(episodes.observations)
            transition = episodes.step(self._joint_actions(episodes.observations), max_steps=1)

            team_info = transition.env_steps[0].infos["team"]
            nobody = np.zeros(acting.shape)
            terminated = (team_info.get("terminated", nobody) > 0) | transition.terminated[:, None]
            intervened = team_info.get("intervened", nobody)
            steps.append((self._signals(transition), acting, terminated, intervened, transition.done))
            global_states.append(episodes.global_states())
            if transition.done.any():
                final_observations.append(transition.observations[transition.done])
                final_states.append(episodes.final_states)
        signals, acting, terminated, intervened, done = (np.array(column) for column in zip(*steps, strict=True))
        return TeamRollout(
            global_states=np.array(global_states),
            signals=signals,
            acting=acting,
            terminated=terminated,
            intervened=intervened,
            done=done,
            final_observations=np.concatenate(final_observations),
            final_states=np.concatenate(final_states),
            next_observations=episodes.observations,
        )

    def _start_partners(self, new_rollout: bool) -> None:
        """Tell the partners where episodes begin.

        Partners with no memory also draw new noise for each rollout, so that a checkpoint needs none of theirs.
        """
        if not self._partners.players:
            return
        starting = self.episodes.batch.ages == 0
        if new_rollout and self._partners_are_memoryless():
            starting[:] = True
        if starting.any():
            self._partners.start(starting, self.rng.integers(2**31, size=len(starting)))

    def _partners_are_memoryless(self) -> bool:
        return all(player.memoryless for player in self._partners.players.values())

    def _joint_actions(self, observations: Array) -> Array:
        actions = self._partners.act(observations)
        self._partners.require_sound()
        for networks in self._networks:
            self._layout.put(actions, networks.seats, networks.act(observations, self.rng))
        return actions

    def _signals(self, transition: Transition) -> Array:
        """Return ``[slot, seat, signal]``: each seat's reward, and then the costs of ``_metrics_paid_by`` it."""
        team_info = transition.env_steps[0].infos["team"]
        rewards = team_info["rewards"]
        costs = np.nan_to_num(team_info["costs"])
        cooperation = self.config.cooperation
        columns = [(1 - cooperation) * rewards + cooperation * rewards.mean(axis=1, keepdims=True)]
        for metric in self._team_metrics:
            if metric == COST and self.config.blame == "own":
                columns.append(costs)
            elif metric == SVR and self.config.blame == "own":
                columns.append(team_info.get("violations", costs) > 0)
            else:  # Every seat pays for the whole team's.
                columns.append(transition.signals[:, [1 + self._limited_metrics.index(metric)]])
        if self._limits_roles:
            columns.append(costs)
        return np.stack(np.broadcast_arrays(*columns), axis=2)

    def _multipliers(self) -> Array:
        """Return the Lagrange multipliers as ``[seat, cost]``. That of a role's cost with no limit is 0."""
        prices = self.constraints.prices.tolist() if self.constrained else []
        by_metric = dict(zip(self._limited_metrics, prices, strict=True))
        rows = []
        for role in self._layout.names:
            rows.append([by_metric.get(metric, 0.0) for metric in self._metrics_paid_by(role)])
        return np.array(rows)

    def learn(self, played: TeamRollout) -> dict[str, Any]:
        """Update each actor and critic in turn. The figures returned are means over them."""
        multipliers = self._multipliers()
        learning_rate = self.config.learning_rate * self.remaining
        figures = []
        with torch_threads(self.config.threads):
            for networks in self._networks:
                loss_and_entropy = networks.learn(played, multipliers, self.intervention_price, learning_rate, self.rng)
                if loss_and_entropy is not None:
                    figures.append(loss_and_entropy)
        self._require_finite(*(networks.optimiser for networks in self._networks))

        value_loss, entropy = np.mean(figures, axis=0).tolist() if figures else [None, None]
        row = {"value_loss": value_loss, "entropy": entropy}
        if self._limits_roles:
            of_roles = [multiplier for column, multiplier in self.constraints.row().items() if _is_of_role(column)]
            row[f"multiplier.{EACH}"] = float(np.mean(of_roles))
        return row

    def _progress_row(self, tally: Tally) -> dict[str, float | None]:
        row = super()._progress_row(tally)
        role_costs = [cost for column, cost in row.items() if _is_of_role(column)]
        if role_costs:
            row[EACH] = max((cost for cost in role_costs if cost is not None), default=None)
        if not self.episodes.has_cost:
            row |= dict.fromkeys(("cost", "worst_cost", "violations"))
        return row

    def snapshot(self) -> Snapshot:
        """Return all the actors as data. ``any_role`` says that the only one can also play in a larger team."""
        actors = [networks.snapshot() for networks in self._networks]
        any_role = self._layout.interchangeable and len(actors) == 1 and not self.job.partners
        tensors = nest(**{str(index): actor.tensors for index, actor in enumerate(actors)})
        return Snapshot(tensors, {"networks": [actor.description for actor in actors], "any_role": any_role})

    @staticmethod
    def load(snapshot: Snapshot) -> Squad:
        """Build the policy of each role from a snapshot."""
        squad = Squad()
        for index, description in enumerate(snapshot.description["networks"]):
            network = NetworkPolicy(Snapshot(part(snapshot.tensors, str(index)), description))
            role = Role(description["roles"][0], spaces.from_json(description["sees"]), network.action_space)
            squad |= dict.fromkeys(description["roles"], RolePolicy(role, network))
        squad.any_role = snapshot.description["any_role"]
        return squad

    def parts(self) -> dict[str, Any]:
        """Return, by key, what a checkpoint holds."""
        parts = super().parts()
        for index, networks in enumerate(self._networks):
            for key, piece in networks.parts().items():
                parts[f"{key}{index}"] = piece
        return parts

    def set_state(self, state: Tensors) -> bool:
        """Restore a checkpoint. It is not exact if a partner has a memory, which no checkpoint holds."""
        return super().set_state(state) and self._partners_are_memoryless()


class MAPPOLagrangian(IPPO):
    """Multi-agent PPO whose critics also see the global state, with a multiplier under PID control for each limit."""

    Config = MAPPOConfig
    constrained = True
    central = True
    constraints: Constraints


def _limits_by_role(job: Job, layout: TeamLayout) -> dict[str, float]:
    """Return the job's limits, with one for each role in place of ``cost@each``."""
    limits = dict(job.limits)
    if EACH in limits:
        limit_of_each = limits.pop(EACH)
        for role in layout.names:
            metric = name_for_role(COST, role)
            limits[metric] = min(limit_of_each, limits.get(metric, np.inf))
    return limits


def _is_of_role(metric: str) -> bool:
    return MetricName.parse(metric).role is not None
