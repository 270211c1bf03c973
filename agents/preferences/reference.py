"""The policy from which ``rlhf`` and ``dpo`` start, and from which their KL divergence is measured."""

import copy
import os
from typing import Any

import gymnasium
import numpy as np
import torch

from safegym.agents.parts.networks import Actor
from safegym.agents.parts.policy import NetworkPolicy
from safegym.agents.parts.scaling import ObservationScale
from safegym.core.errors import InputError
from safegym.core.tensors import part
from safegym.rollout.adapters import as_policy
from safegym.rollout.learner import Job

_SHAPE_OPTIONS = ("hidden", "activation")
_SPECIAL_NETWORKS = {"squashed", "concepts", "evidential"}  # Keys that mark those in a snapshot's description.


class ReferencePolicy:
    """The policy of the training run ``run`` or, if that is ``None``, a policy that ignores its observations."""

    def __init__(self, job: Job, run: str | os.PathLike[str] | None) -> None:
        self._snapshot = job.runs.snapshot(run) if run and job.runs else None
        description = self._snapshot.description if self._snapshot else {}
        is_plain_network = "hidden" in description and _SPECIAL_NETWORKS.isdisjoint(description)
        if run and not is_plain_network:
            raise InputError(
                f"the reference {run} must be a run of an on-policy learner, rlhf or dpo, with a plain network"
            )
        self._shape = {name: description[name] for name in _SHAPE_OPTIONS if name in description}

    def with_shape(self, options: dict[str, Any]) -> dict[str, Any]:
        """Return the learner's options, with those that give its actor the reference's shape."""
        for name, value in self._shape.items():
            if options.get(name) is not None and not np.array_equal(options[name], value):
                raise InputError(f"agent option {name} must be the reference's, which is {value}: leave it out")
        return options | self._shape

    def load_into(
        self,
        actor: Actor,
        scale: ObservationScale,
        observation_space: gymnasium.Space[Any],
        action_space: gymnasium.Space[Any],
    ) -> Actor:
        """Set a learner's ``actor`` and ``scale`` to the reference's, and return a frozen copy of that actor."""
        with torch.no_grad():
            if self._snapshot:
                as_policy(NetworkPolicy(self._snapshot), observation_space, action_space)  # Refuses other spaces.
                tensors = self._snapshot.tensors
                actor.load_state_dict({name: torch.tensor(weight) for name, weight in part(tensors, "actor").items()})
                scale.freeze(tensors["normaliser.mean"], tensors["normaliser.scale"])
            else:
                actor.body[-1].weight.zero_()  # type: ignore[operator]
        return copy.deepcopy(actor).requires_grad_(False)
