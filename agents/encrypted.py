"""A policy that acts on observations under CKKS encryption. RESEARCH CODE, which nobody has reviewed."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from safegym.agents.parts.policy import NetworkPolicy
from safegym.core.errors import InputError, RunError
from safegym.core.options import require_extra
from safegym.core.types import Array
from safegym.maths.nets import Square

_DEGREE, _MODULI, _SCALE = 8192, [54, 35, 35, 35, 54], 2.0**35  # 128-bit security allows 218 bits.
_DEPTH, _MOST_WEIGHTS = 3, 20_000
_ROOM = 2.0**17  # Beyond this a result would wrap round.


class EncryptedServer:
    """Holds the weights and the public keys. Each ciphertext is one feature, for a whole batch."""

    def __init__(self, public: bytes, stages: Sequence[Sequence[nn.Module]]) -> None:
        import tenseal

        self.context, self._stages = tenseal.context_from(public, n_threads=1), stages

    def run(self, stage: int, features: Sequence[bytes]) -> list[bytes]:
        import tenseal

        values = [tenseal.ckks_vector_from(self.context, one) for one in features]
        for layer in self._stages[stage]:
            if isinstance(layer, nn.Linear):
                values = [
                    _weighted(values, own, bias)
                    for own, bias in zip(layer.weight.tolist(), layer.bias.tolist(), strict=True)
                ]
            else:
                values = [one.square() for one in values]
        return [one.serialize() for one in values]


def _weighted(values: Sequence[Any], weights: Sequence[float], bias: float) -> Any:
    # A weight that rounds to 0 would give a ciphertext that hides nothing, which SEAL refuses.
    first, *rest = (
        value * (weight if abs(weight) > 2 / _SCALE else 2 / _SCALE)
        for value, weight in zip(values, weights, strict=True)
    )
    for term in rest:
        first += term
    return first + bias


class EncryptedPolicy(NetworkPolicy):
    """The client standardises and encrypts an observation, and decrypts the network's outputs.

    The server computes all of a network with one hidden layer of squares. Any other activation, or more depth, is a
    round trip: the client applies it in the clear, and so sees that layer.
    """

    def __init__(self, policy: Any) -> None:
        require_extra("privacy", "tenseal", "an encrypted policy")
        import tenseal

        if (
            type(policy) is not NetworkPolicy
            or sum(one.numel() for one in policy.actor.body.parameters()) > _MOST_WEIGHTS
        ):
            raise InputError(
                f"encryption takes a run of ours with one network of up to {_MOST_WEIGHTS:,} weights: clone it with bc"
            )
        vars(self).update(vars(policy))
        stages: list[list[nn.Module]] = [[]]
        self._between: list[nn.Module] = []
        for layer in policy.actor.body:
            if not (is_polynomial := isinstance(layer, nn.Linear | Square)) or len(stages[-1]) == _DEPTH:
                self._between.append(nn.Identity() if is_polynomial else layer)
                stages.append([])
            stages[-1] += [layer] * is_polynomial
        self._context = tenseal.context(tenseal.SCHEME_TYPE.CKKS, _DEGREE, coeff_mod_bit_sizes=_MODULI, n_threads=1)
        self._context.global_scale = _SCALE
        self.server = EncryptedServer(self._context.serialize(save_secret_key=False), stages)
        self.round_trips, self.bytes_sent = len(stages), 0
        seen = (
            "The client saw only the outputs"
            if len(stages) == 1
            else f"Each action took {len(stages)} round trips, in which the client saw hidden layers"
        )
        self.caveats = [f"The network ran on encrypted observations, by research code. {seen}."]

    def _body(self, inputs: torch.Tensor) -> torch.Tensor:
        for stage, after in enumerate([*self._between, nn.Identity()]):
            parts = np.array_split(inputs.numpy(), -(-len(inputs) // (_DEGREE // 2)))
            inputs = after(torch.from_numpy(np.concatenate([self._ask(stage, rows) for rows in parts])))
        return inputs

    def _ask(self, stage: int, rows: Array) -> Array:
        import tenseal

        sent = [tenseal.ckks_vector(self._context, column).serialize() for column in rows.T.tolist()]
        answer = self.server.run(stage, sent)
        self.bytes_sent += sum(map(len, (*sent, *answer)))
        outputs = np.array([tenseal.ckks_vector_from(self._context, one).decrypt() for one in answer]).T
        if np.abs(outputs).max() > _ROOM / 2:
            raise RunError("an output of the encrypted network is too large to be trusted")
        return outputs

    def _outputs(self, observations: Any) -> torch.Tensor:
        inputs = self._standardised(observations)
        return self.actor.finish(self._body(inputs), inputs)

    def view(self) -> Any:
        from safegym.rollout.whitebox import View

        return View(lack="the policy is encrypted")
