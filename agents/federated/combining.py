"""How the server turns the replies of one round into one step of the shared weights."""

from collections.abc import Collection
from typing import Any

import numpy as np

from safegym.agents.federated.client import VOTE_BYTES, ClientReply
from safegym.agents.federated.config import FederatedConfig
from safegym.agents.federated.hosts import Replies
from safegym.agents.federated.ledger import RoundLedger
from safegym.core.types import Array
from safegym.maths.aggregation import aggregate
from safegym.maths.compression import size_of
from safegym.privacy.noise import Noise

_MAX_ENTRY = 1e12  # With a larger number in an update, the next round's sums would overflow.

#: By the index of each client that was asked: the change of its shared weights, or ``None`` if that is left out.
Updates = dict[int, Array | None]


class UpdateCombiner:
    """Decodes and checks the clients' updates, and combines those that are sound.

    Args:
        config: The federation's options.
        codec: The clients' codec.
        ledger: Where to count the traffic and the updates that are left out.
        constrained: Whether the clients work under limits, and so have votes of different weights.
        noise_multiplier: The deviation of a private run's noise, in units of ``update_clip``.
    """

    def __init__(
        self, config: FederatedConfig, codec: Any, ledger: RoundLedger, constrained: bool, noise_multiplier: float
    ) -> None:
        self._config = config
        self._codec = codec
        self._ledger = ledger
        self._noise_multiplier = noise_multiplier
        self._uses_votes = config.weighted and config.aggregator == "mean" and constrained and not config.is_private

    def step(self, replies: Replies, dropouts: Collection[int], noise: Noise) -> Array | None:
        """Return the change of the shared weights, or ``None`` if the round is skipped for want of updates.

        A private round is never skipped, since that would show who took part.
        """
        updates: Updates = {}
        for client, reply in replies.items():
            updates[client] = self._receive(client, "it dropped out" if client in dropouts else reply)
        received = len(_present(updates))

        if self._config.is_private:
            senders = [client for client in updates if client not in dropouts]
            self._count_round(is_idle=bool(senders) and not received)
            for client in senders:  # One that fails sends zeros, or its data could decide whether a secure sum opens.
                if updates[client] is None:
                    updates[client] = np.zeros(self._codec.size, np.float32)
            return self._private_mean(self._with_collusion(updates), noise)

        is_idle = received < self._config.min_updates
        self._count_round(is_idle)
        if is_idle:
            self._ledger.skipped_rounds += 1
            return None
        updates = self._with_collusion(updates)
        if self._config.aggregator == "mean":
            votes = {client: reply.vote for client, reply in replies.items() if isinstance(reply, ClientReply)}
            return self._weighted_mean(updates, votes)
        rows = np.array(list(_present(updates).values()))
        return aggregate(self._config.aggregator, rows, self._config.liars_tolerated)

    def _count_round(self, is_idle: bool) -> None:
        self._ledger.idle_rounds = self._ledger.idle_rounds + 1 if is_idle else 0

    def _receive(self, client: int, reply: ClientReply | str) -> Array | None:
        """Return the update in a reply. If there is no sound one, record why and return ``None``."""
        if isinstance(reply, str):
            self._ledger.drop(client, reply)
            return None
        if not self._config.secure:  # A secure sum counts its own traffic.
            self._ledger.bytes_up += size_of(reply.message) + (VOTE_BYTES if self._uses_votes else 0)
        try:
            update = np.asarray(self._codec.decode(reply.message), np.float32)
        except (ValueError, IndexError, TypeError, StopIteration):
            update = None
        if update is None or update.shape != (self._codec.size,):
            self._ledger.drop(client, "it had the wrong shape")
            return None
        if not ((np.abs(update) < _MAX_ENTRY).all() and 1 <= reply.vote < _MAX_ENTRY):  # NaN fails both tests.
            self._ledger.drop(client, "it held NaN, or a number beyond 1e12")
            return None
        return update

    def _with_collusion(self, updates: Updates) -> Updates:
        """Simulate liars who know the honest updates, and all stay just within their spread (Baruch et al., 2019)."""
        config = self._config
        present = _present(updates)
        honest = [update for client, update in present.items() if not config.is_liar(client)]
        if config.lie != "collusion" or not honest:
            return updates
        lie = np.mean(honest, axis=0) - config.lie_size * np.std(honest, axis=0)
        return updates | {client: lie for client in present if config.is_liar(client)}

    def _private_mean(self, updates: Updates, noise: Noise) -> Array:
        """Clip each update, add Gaussian noise to their sum, and divide by the number that is expected."""
        config = self._config
        clipped = dict(updates)
        for client, update in _present(updates).items():
            norm = float(np.linalg.norm(update.astype(np.float64)))
            clipped[client] = update * config.update_clip / max(norm, config.update_clip)
        has_enough = len(_present(updates)) >= config.min_updates
        total = self._sum(clipped) if has_enough else np.zeros(self._codec.size)
        noisy_total = total + self._noise_multiplier * config.update_clip * noise.normal(len(total))
        return noisy_total / (config.participation * config.clients)  # The number that took part is secret.

    def _weighted_mean(self, updates: Updates, votes: dict[int, float]) -> Array:
        """Return the mean. Each client's weight travels as one more entry, so that a secure sum hides it too."""
        weighted = dict(updates)
        for client, update in _present(updates).items():
            weight = votes[client] if self._uses_votes else 1
            weighted[client] = np.append(update, 1.0) * weight
        total = self._sum(weighted)
        return total[:-1] / total[-1]

    def _sum(self, updates: Updates) -> Array:
        if not self._config.secure:
            return np.sum(list(_present(updates).values()), axis=0)
        from safegym.privacy import secure

        encoded = [None if update is None else secure.to_ring(update) for update in updates.values()]
        total, messages = secure.exchange(encoded, self._config.min_updates)
        self._ledger.bytes_up += sum(memoryview(message).nbytes for message in messages)
        return secure.from_ring(total)


def _present(updates: Updates) -> dict[int, Array]:
    return {client: update for client, update in updates.items() if update is not None}
