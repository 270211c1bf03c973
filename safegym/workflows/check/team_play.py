"""Playing a team at random through the joint environment that ``eval`` steps, with each role's part kept."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, cast

import gymnasium
import numpy as np

from safegym.core import spaces
from safegym.core.types import Array
from safegym.teams.joint import JointEnv
from safegym.workflows.check.play import MAX_STEPS, Diagnostic, PlayedEpisode, at_step, misfit, random_actions


@dataclass
class PlayedTeam(PlayedEpisode):
    """One episode of a team.

    Attributes:
        role_infos: For each seat, its infos as they were counted, so that each cost is in exactly one.
        costs_by_layer: The episode's cost at each layer that might write one, from the outermost inwards.
    """

    role_infos: dict[int, list[dict[str, Any]]] = field(default_factory=lambda: defaultdict(list))
    costs_by_layer: list[float] = field(default_factory=list)

    def by_role(self, name: str) -> Array:
        """Return ``[step, seat]`` of an entry of ``info["team"]``, such as ``"costs"``."""
        return np.array([info["team"][name] for info in self.infos])


class RandomTeam:
    """Plays episodes of a joint environment with random actions that the roles' masks allow.

    Args:
        env: What ``EnvSpec.make`` gives for a team.
        has_batched_twin: Whether the episodes will be compared with a batched class's. Then they take the actions
            that it will be given and keep their observations. Otherwise they keep only a digest of each.

    Attributes:
        findings: What has been wrong with observations and masks so far, by kind.
    """

    def __init__(self, env: gymnasium.Env[Any, Any], *, has_batched_twin: bool) -> None:
        self._env = env
        self._joint = cast(JointEnv, env.unwrapped)
        self._layout = self._joint.layout
        self._has_batched_twin = has_batched_twin
        self.findings: dict[str, Diagnostic] = {}

    def play(self, seed: int) -> PlayedTeam:
        """Play one episode, for at most ``MAX_STEPS``."""
        episode = PlayedTeam(seed, [])
        proposals = self._proposals(seed)
        generator = np.random.default_rng(seed)
        observation, _ = self._env.reset(seed=seed)
        self._inspect(episode, observation)
        while episode.ending is None and len(episode.actions) < MAX_STEPS:
            action = next(proposals)
            if not self._layout.is_text:
                self._keep_to_masks(action, observation, generator, episode)
            observation, reward, terminated, truncated, info = self._env.step(action)
            episode.actions.append(action)
            episode.rewards.append(float(reward))
            episode.infos.append(info)
            for seat, role_info in self._joint.role_infos.items():
                episode.role_infos[seat].append(role_info)
            self._inspect(episode, observation)
            if terminated or truncated or "error" in info:
                episode.ending = "terminated" if terminated else "truncated"
        episode.costs_by_layer = self._joint.meter.costs_by_layer
        return episode

    def _add_error(self, check: str, message: str) -> None:
        self.findings.setdefault(check, Diagnostic("error", check, message))

    def _proposals(self, seed: int) -> Iterator[Any]:
        layout = self._layout
        if self._has_batched_twin:
            yield from map(np.array, random_actions(layout.action_space, seed))
        streams = [random_actions(role.action_space, seed + seat) for seat, role in enumerate(layout.roles)]
        for actions in zip(*streams, strict=True):
            if layout.is_text:
                yield json.dumps(dict(zip(layout.names, actions, strict=True)))
                continue
            joint = layout.blank_actions(1)
            for seat, action in enumerate(actions):
                layout.put(joint, [seat], np.asarray(action))
            yield joint[0]

    def _keep_to_masks(self, action: Array, observation: Array, rng: np.random.Generator, episode: PlayedTeam) -> None:
        """Replace in place each role's action that its mask forbids."""
        layout = self._layout
        for seat in np.flatnonzero(layout.acting(observation[None])[0]).tolist():
            role = layout.roles[seat]
            if not role.masked:
                continue
            mask = observation[seat, : role.width][spaces.mask_slice(role.row_space, role.action_space)]
            allowed = np.flatnonzero(mask) + spaces.bounds(role.action_space)[0]
            if not len(allowed):
                where = at_step(episode, len(episode.actions))
                self._add_error("mask-empty", f"{role.name} is to act {where}, and its mask allows no action")
            elif layout.actions(action[None], [seat])[0] not in allowed:
                layout.put(action[None], [seat], np.asarray(rng.choice(allowed)))

    def _inspect(self, episode: PlayedTeam, observation: Any) -> None:
        """Look at what the roles have just been shown, and note the joint observation."""
        if self._layout.is_text:
            episode.observations.append(observation)
            return
        where = at_step(episode, len(episode.actions))
        for agent, role_observation in self._joint.role_observations.items():
            if not np.isfinite(observation[self._joint.agents.index(agent)]).all():
                self._add_error("finite-observation", f"NaN or infinity in the observation of {agent} {where}")
            elif what := misfit(role_observation, self._joint.env.observation_space(agent)):
                self._add_error("observation-space", f"the observation of {agent} {where} {what}")
        episode.observations.append(observation if self._has_batched_twin else hashlib.sha256(observation).hexdigest())
