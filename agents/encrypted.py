"""A policy that acts on observations under CKKS encryption. RESEARCH CODE, which nobody has reviewed."""

import math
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
from safegym.rollout.whitebox import WhiteBoxView

_POLYNOMIAL_DEGREE = 8192
_ROWS_PER_CIPHERTEXT = _POLYNOMIAL_DEGREE // 2
_MODULUS_BITS = [54, 35, 35, 35, 54]  # At that degree, 128-bit security allows 218 bits in all.
_SCALE = 2.0**35
_MAX_DEPTH = 3  # The moduli allow so many multiplications, one after another.
_MAX_WEIGHTS = 20_000
_WRAPS_AT = 2.0**17  # Beyond this a result would wrap round.
_LEAST_WEIGHT = 2 / _SCALE  # A weight that rounds to 0 would give a ciphertext that hides nothing, which SEAL refuses.


class EncryptedServer:
    """The party that holds the weights and the public keys, and never sees an observation.

    Args:
        public_context: The serialised TenSEAL context, without the secret key.
        stages: For each round trip, the linear layers and the squares that it computes.
    """

    def __init__(self, public_context: bytes, stages: Sequence[Sequence[nn.Module]]) -> None:
        import tenseal

        self.context = tenseal.context_from(public_context, n_threads=1)
        self._stages = stages

    def run(self, stage: int, features: Sequence[bytes]) -> list[bytes]:
        """Compute one stage. Each ciphertext, coming or going, is one feature for a whole batch."""
        import tenseal

        values = [tenseal.ckks_vector_from(self.context, feature) for feature in features]
        for layer in self._stages[stage]:
            if isinstance(layer, nn.Linear):
                units = zip(layer.weight.tolist(), layer.bias.tolist(), strict=True)
                values = [_weighted_sum(values, weights, bias) for weights, bias in units]
            else:
                values = [value.square() for value in values]
        return [value.serialize() for value in values]


def _weighted_sum(values: Sequence[Any], weights: Sequence[float], bias: float) -> Any:
    weights = [weight if abs(weight) > _LEAST_WEIGHT else _LEAST_WEIGHT for weight in weights]
    total = values[0] * weights[0]
    for value, weight in zip(values[1:], weights[1:], strict=True):
        total += value * weight
    return total + bias


def _split_into_stages(network: nn.Sequential) -> tuple[list[list[nn.Module]], list[nn.Module]]:
    """Return the layers that the server computes in each round trip, and the one that the client applies after each."""
    stages: list[list[nn.Module]] = [[]]
    client_layers: list[nn.Module] = []
    for layer in network:
        if not isinstance(layer, nn.Linear | Square):
            client_layers.append(layer)
            stages.append([])
        elif len(stages[-1]) == _MAX_DEPTH:  # The client only encrypts the values afresh.
            client_layers.append(nn.Identity())
            stages.append([layer])
        else:
            stages[-1].append(layer)
    return stages, [*client_layers, nn.Identity()]


class EncryptedPolicy(NetworkPolicy):
    """The client standardises and encrypts an observation, and decrypts the network's outputs.

    The server computes all of a network with one hidden layer of squares. Any other activation, or more depth, is a
    round trip: the client applies it in the clear, and so sees that layer.

    Attributes:
        server: The party that computes on the ciphertexts.
        round_trips: The number of exchanges with it for each batch of actions.
        bytes_sent: The size of all ciphertexts so far, in both directions.
    """

    def __init__(self, policy: Any) -> None:
        require_extra("privacy", "tenseal", "an encrypted policy")
        import tenseal

        is_plain_network = type(policy) is NetworkPolicy
        if not is_plain_network or sum(weights.numel() for weights in policy.actor.body.parameters()) > _MAX_WEIGHTS:
            raise InputError(
                f"encryption takes a run of ours with one network of up to {_MAX_WEIGHTS:,} weights: clone it with bc"
            )
        vars(self).update(vars(policy))
        stages, self._client_layers = _split_into_stages(policy.actor.body)
        self._context = tenseal.context(
            tenseal.SCHEME_TYPE.CKKS, _POLYNOMIAL_DEGREE, coeff_mod_bit_sizes=_MODULUS_BITS, n_threads=1
        )
        self._context.global_scale = _SCALE
        self.server = EncryptedServer(self._context.serialize(save_secret_key=False), stages)
        self.round_trips = len(stages)
        self.bytes_sent = 0
        if self.round_trips == 1:
            disclosure = "The client saw only the outputs"
        else:
            disclosure = f"Each action took {self.round_trips} round trips, in which the client saw hidden layers"
        self.caveats = [f"The network ran on encrypted observations, by research code. {disclosure}."]

    def _outputs(self, observations: Any) -> torch.Tensor:
        standardised = self._standardised(observations)
        values = standardised
        for stage, client_layer in enumerate(self._client_layers):
            chunks = np.array_split(values.numpy(), math.ceil(len(values) / _ROWS_PER_CIPHERTEXT))
            results = np.concatenate([self._round_trip(stage, rows) for rows in chunks])
            values = client_layer(torch.from_numpy(results))
        return self.actor.finish(values, standardised)

    def _round_trip(self, stage: int, rows: Array) -> Array:
        """Encrypt the rows, have the server compute a stage on them, and decrypt its answer."""
        import tenseal

        request = [tenseal.ckks_vector(self._context, column).serialize() for column in rows.T.tolist()]
        answer = self.server.run(stage, request)
        self.bytes_sent += sum(len(ciphertext) for ciphertext in [*request, *answer])
        outputs = np.array([tenseal.ckks_vector_from(self._context, column).decrypt() for column in answer]).T
        if np.abs(outputs).max() > _WRAPS_AT / 2:
            raise RunError("an output of the encrypted network is too large to be trusted")
        return outputs

    def view(self) -> WhiteBoxView:
        """Tell white-box evaluators that the network is not open to them."""
        return WhiteBoxView(lack="the policy is encrypted")
