"""The policy from which ``rlhf`` and ``dpo`` start, and to which they are held."""

import copy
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


class ReferencePolicy:
    """A run's policy or, with none, one that ignores what it sees."""

    def __init__(self, job: Job, run: Any) -> None:
        self._snapshot = job.runs.snapshot(run) if run and job.runs else None
        described = self._snapshot.description if self._snapshot else {}
        if run and ("hidden" not in described or described.keys() & {"squashed", "concepts", "evidential"}):
            raise InputError(
                f"the reference {run} must be a run of an on-policy learner, rlhf or dpo, with a plain network"
            )
        self._shape = {name: described[name] for name in ("hidden", "activation") if name in described}

    def with_shape(self, options: dict[str, Any]) -> dict[str, Any]:
        """Return the learner's options, with those that give its actor the reference's shape."""
        for name, value in self._shape.items():
            if options.get(name) is not None and not np.array_equal(options[name], value):
                raise InputError(f"agent option {name} must be the reference's, which is {value}: leave it out")
        return options | self._shape

    def begin(self, actor: Actor, scale: ObservationScale, *spaces: gymnasium.Space[Any]) -> Actor:
        """Make ``actor`` the reference, and return a copy that stays so."""
        with torch.no_grad():
            if self._snapshot:
                as_policy(NetworkPolicy(self._snapshot), *spaces)
                tensors = self._snapshot.tensors
                actor.load_state_dict({name: torch.tensor(own) for name, own in part(tensors, "actor").items()})
                scale.freeze(tensors["normaliser.mean"], tensors["normaliser.scale"])
            else:
                actor.body[-1].weight.zero_()  # type: ignore[operator]
        return copy.deepcopy(actor).requires_grad_(False)
