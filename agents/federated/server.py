"""``federated``: rounds in which some clients' updates are combined and sent back. All clients are simulated."""

import dataclasses
import math
from collections.abc import Callable
from contextlib import closing
from typing import Any

import gymnasium
import numpy as np

from safegym.agents.federated import review
from safegym.agents.federated.client import VOTE_BYTES, Client, ClientReply, ClientSpec, RoundRequest
from safegym.agents.federated.combining import UpdateCombiner
from safegym.agents.federated.config import FederatedConfig
from safegym.agents.federated.hosts import Hosts, Replies
from safegym.agents.federated.ledger import RoundLedger
from safegym.agents.parts.fixed_scale import fixed_scale, public_observations
from safegym.agents.parts.policy import NetworkPolicy
from safegym.agents.parts.privacy_claim import PrivacyClaim, privacy_claim
from safegym.core import spaces
from safegym.core.errors import InputError, RunError
from safegym.core.options import configure
from safegym.core.policy import Snapshot
from safegym.core.seeds import MAX_SEED
from safegym.core.tensors import nest, part
from safegym.core.types import Array, Tensors
from safegym.maths.compression import size_of, with_feedback
from safegym.privacy.accounting import sgd_epsilon, sgd_noise
from safegym.privacy.noise import Noise
from safegym.rollout.assessment import Assessment
from safegym.rollout.learner import Job

_MAX_IDLE_ROUNDS = 20  # After so many rounds in a row with too few updates, the training has failed.
_CLIENT_SEED_STRIDE = 7_919_993
_PERSONAL_CAVEAT = (
    "A client's limits were checked for its own policy, which --set client=N plays, and not for the shared one."
)


class Federated:
    """FedAvg (McMahan et al., 2017) over clients that each run ``ppo-lag``, and so each hold the limits themselves.

    One iteration is one round. ``Hosts`` has the chosen clients train from the shared weights, ``UpdateCombiner`` makes
    one step of their replies, and that step is added to the shared weights. ``steps`` counts all clients' steps.
    """

    Config = FederatedConfig
    takes_gaps = True
    keeps_last = True
    free_options = ("workers", "ray", "deadline")

    def __init__(self, job: Job, **options: Any) -> None:
        given = configure(FederatedConfig, options, "agent")
        given.check()
        with closing(job.spec.make()) as env:
            observation_space = env.observation_space
            masked = spaces.mask_slice(observation_space, env.action_space) is not None
        if spaces.is_text(observation_space):
            raise InputError(spaces.NO_TEXT)
        if given.patience:
            raise InputError("patience would draw one client's actor anew behind the others' backs: leave it out")
        config = dataclasses.replace(given.filled(job.spec, masked), patience=0.0)
        self.job = job
        self.config = config
        self.constrained = bool(job.limits)
        self.private = config.is_private

        self._steps_per_round = config.client_steps * config.clients_per_round
        self._rounds = math.ceil((job.steps or given.default_steps(job.spec, masked)) / self._steps_per_round)
        self._shared_rounds = self._rounds  # The rounds before any fine-tuning.
        if config.personal == "fine-tune":
            self._shared_rounds = max(self._rounds - math.ceil(config.fine_tuning * self._rounds), 1)
        self.steps = 0
        self.total_steps = self._rounds * self._steps_per_round

        template_spec = self._template_spec(observation_space)
        self._client_specs = self._make_client_specs(template_spec)
        # The template never trains. It gives the first weights and the codec, and makes a policy of any weights.
        self._template = Client(template_spec)
        self._check_client_spaces()
        self._check_codec()
        self._weights = self._template.weights
        self._residual = np.zeros(self._template.codec.size, np.float32)  # What compression has left out so far.

        self._noise_multiplier, self._claim = self._plan_privacy()
        self._ledger = RoundLedger()
        self._combiner = UpdateCombiner(
            config, self._template.codec, self._ledger, self.constrained, self._noise_multiplier
        )
        self._hosts = Hosts(self._client_specs, config.workers, config.ray, config.deadline)

    # Setting up.

    def _template_spec(self, observation_space: gymnasium.Space[Any]) -> ClientSpec:
        """Return the spec of an honest client in the named environment, with a scale that tells of no client."""
        job = dataclasses.replace(self.job, steps=self.config.client_steps, runs=None)
        rows = np.concatenate([public_observations(job.spec, job.seed, policy) for policy in ("random", "noop")])
        scale = fixed_scale(rows, observation_space)
        return ClientSpec(job, self.config, scale.mean, scale.scale, lies=False)

    def _make_client_specs(self, template: ClientSpec) -> list[ClientSpec]:
        """Return a spec for each client, with its own environment and seed."""
        specs = []
        for client, environment_options in enumerate(self._client_environments()):
            job = dataclasses.replace(
                template.job,
                spec=self.job.spec.shifted(environment_options),
                steps=self._rounds * self.config.client_steps,
                seed=(self.job.seed + (client + 1) * _CLIENT_SEED_STRIDE) % MAX_SEED,
            )
            specs.append(dataclasses.replace(template, job=job, lies=self.config.is_liar(client)))
        return specs

    def _client_environments(self) -> list[Any]:
        """Return each client's options of the environment: the user's, or else those that it publishes."""
        clients = range(self.config.clients)
        given = self.config.environments
        if given:
            return [given[client % len(given)] for client in clients]
        published = self.job.spec.built_traits().client_options
        return [published(client) if published else {} for client in clients]

    def _check_client_spaces(self) -> None:
        expected = _described_spaces(self._template)
        for spec in self._client_specs[: len(self.config.environments) or 1]:
            with closing(spec.job.spec.make()) as env:
                if _described_spaces(env) != expected:
                    raise InputError("every client's environment must have the spaces of the one that is named")

    def _check_codec(self) -> None:
        config = self.config
        codec = self._template.codec
        if not codec.size:
            raise InputError("with personal=head and no hidden layer, nothing would be shared")
        plain_bytes = 4 * codec.size  # In float32.
        ratio = plain_bytes / (size_of(codec.encode(np.ones(codec.size))) + VOTE_BYTES)
        if config.compression and ratio < config.compression_ratio:
            raise InputError(
                f"{config.compression} shrinks this actor {ratio:.3g} times at most: lower compression_ratio"
            )

    def _plan_privacy(self) -> tuple[float, PrivacyClaim]:
        """Return the noise multiplier that keeps all rounds within ``epsilon``, and the claim that follows."""
        config = self.config
        if config.epsilon is None:
            return 0.0, PrivacyClaim({}, [])
        # A secure sum shows who took part, so sampling buys it no privacy.
        sampling_rate = 1.0 if config.secure else config.participation
        multiplier = sgd_noise(config.epsilon, sampling_rate, self._rounds, config.delta)
        epsilon = sgd_epsilon(sampling_rate, multiplier, self._rounds, config.delta)
        unit = "all of each client's episodes"
        claim = privacy_claim(epsilon, config.delta, unit=unit, units=config.clients, seeded_noise=config.seeded_noise)
        return multiplier, claim

    # One round.

    def iterate(self) -> dict[str, float | None]:
        """Run one round, and return a row of progress. That of a private run is empty."""
        config = self.config
        round_index = self.steps // self._steps_per_round
        rng = np.random.default_rng([self.job.seed, round_index])
        noise = Noise([self.job.seed, round_index] if config.seeded_noise else None)
        clients = self._choose_clients(rng, noise)
        dropouts = set(np.flatnonzero(rng.random(config.clients) < config.dropout).tolist())

        requests = {
            client: RoundRequest(self._weights, round_index, self._has_fine_tuned(client)) for client in clients
        }
        replies = self._hosts.run_round(requests)
        self.steps += self._steps_per_round

        if round_index < self._shared_rounds:
            step = self._combiner.step(replies, dropouts, noise)
            if step is not None:
                self._broadcast(step)
        self._require_progress()
        return {} if self.private else self._progress_row(replies)

    def _choose_clients(self, rng: np.random.Generator, noise: Noise) -> list[int]:
        config = self.config
        shuffled = rng.permutation(config.clients)  # It is always drawn, so that ``rng`` goes on alike in all runs.
        if self.private and not config.secure:  # The guarantee rests on Poisson sampling, in secret.
            return np.flatnonzero(noise.uniform(config.clients) < config.participation).tolist()
        return np.sort(shuffled[: config.clients_per_round]).tolist()

    def _has_fine_tuned(self, client: int) -> bool:
        """Return whether a client has trained after the last shared round, and so has weights of its own."""
        state = self._hosts.states.get(client)
        return state is not None and bool(state["steps"] > self._shared_rounds * self.config.client_steps)

    def _broadcast(self, step: Array) -> None:
        """Add a step to the shared weights, as the clients would decode it."""
        codec = self._template.codec
        message = with_feedback(codec, step, self._residual) if self.config.compression else codec.encode(step)
        self._ledger.bytes_down += size_of(message) * self.config.clients  # One that sits out must still catch up.
        self._weights[self._template.is_shared] += codec.decode(message)

    def _require_progress(self) -> None:
        idle_rounds = self._ledger.idle_rounds
        if idle_rounds >= min(_MAX_IDLE_ROUNDS, self._shared_rounds):
            reason, _ = self._ledger.drops_by_reason.most_common(1)[0]
            raise RunError(f"{idle_rounds} rounds in a row had too few updates. Most often, {reason}")

    def _progress_row(self, replies: Replies) -> dict[str, float | None]:
        """Sum up the rows of the honest clients that replied."""
        client_rows = []
        for client, reply in replies.items():
            if isinstance(reply, ClientReply) and not self.config.is_liar(client):
                client_rows.append(reply.row)

        def combined(column: str, combine: Callable[[Any], Any]) -> float | None:
            values = [row[column] for row in client_rows if row.get(column) is not None]
            return float(combine(values)) if values else None

        averaged = ("return", "cost", "multiplier", "entropy", *self.job.limits)
        return {column: combined(column, np.mean) for column in averaged} | {
            "episodes": combined("episodes", sum),
            "violations": combined("violations", sum),
            "worst_cost": combined("worst_cost", max),
            "dropped": self._ledger.dropped_updates,
            "bytes": self._ledger.bytes_up + self._ledger.bytes_down,
        }

    # The result.

    @property
    def facts(self) -> dict[str, Any]:
        """What the run's manifest records. That of a private run tells nothing of who took part."""
        if self.private:
            return self._claim.facts | {"rounds": self._rounds, "noise_multiplier": self._noise_multiplier}
        return {"rounds": self._rounds} | self._ledger.facts()

    @property
    def caveats(self) -> list[str]:
        """The sentences that stand beside the run's figures."""
        caveats = [
            f"These are the shared policy's figures in the environment as it is named. The {self.config.clients} "
            "clients are simulated."
        ]
        if self.config.personal:
            caveats.append(_PERSONAL_CAVEAT)
        return caveats + self._claim.caveats

    def snapshot(self) -> Snapshot:
        """Return the shared policy and, with ``personal``, each client's. Its head is then the median of theirs."""
        is_shared = self._template.is_shared
        shared_weights = self._weights
        personal_weights = self._personal_weights()
        if self.config.personal == "head" and personal_weights:
            shared_weights = np.where(is_shared, shared_weights, np.median(list(personal_weights.values()), axis=0))
        shared_policy = self._snapshot_of(shared_weights)

        clients = {}
        if self.config.personal:
            for client in range(self.config.clients):
                clients[str(client)] = self._snapshot_of(personal_weights.get(client, shared_weights)).tensors
        tensors = shared_policy.tensors | nest(clients=nest(**clients))
        return Snapshot(tensors, shared_policy.description | {"clients": len(clients)})

    def _personal_weights(self) -> dict[int, Array]:
        """Return the own weights of each client that has trained. A personal head goes on the latest shared layers."""
        personal_weights = {}
        for client, state in self._hosts.states.items():
            weights = state["optimiser.weights"]
            if self.config.personal == "head":
                personal_weights[client] = np.where(self._template.is_shared, self._weights, weights)
            elif self.config.personal == "fine-tune":
                personal_weights[client] = weights
        return personal_weights

    def _snapshot_of(self, weights: Array) -> Snapshot:
        self._template.weights = weights
        return self._template.snapshot()

    @staticmethod
    def load(snapshot: Snapshot) -> NetworkPolicy:
        """Return the shared policy, with any personal ones as its ``clients``."""
        clients = []
        for index in range(snapshot.description["clients"]):
            client = NetworkPolicy(Snapshot(part(snapshot.tensors, f"clients.{index}"), snapshot.description))
            client.samples = snapshot.description.get("samples", False)
            clients.append(client)
        policy = NetworkPolicy(snapshot)
        policy.clients = clients
        policy.caveats = [_PERSONAL_CAVEAT] if clients else []
        return policy

    def review(self, policy: NetworkPolicy, episodes: int) -> dict[str, Assessment]:
        """Score each honest client in its own environment, unless the run is private."""
        if self.private:
            return {"clients": review.withheld_assessment(self.job)}
        return {"clients": review.assess_clients(self.job, self._client_specs, policy, episodes, self._ledger)}

    # Checkpoints.

    def get_state(self) -> Tensors:
        """Return a checkpoint. A private run's holds nothing of the clients, which resume with new optimisers."""
        state = {"steps": np.array(self.steps), "weights": self._weights.copy(), "owed": self._residual.copy()}
        if self.private:
            return state
        clients = {f"client{client}": client_state for client, client_state in self._hosts.states.items()}
        return state | {"record": self._ledger.to_bytes()} | nest(**clients)

    def set_state(self, state: Tensors) -> bool:
        """Restore a checkpoint, and return whether the training goes on exactly."""
        self.steps = int(state["steps"])
        self._weights = state["weights"].copy()
        self._residual = state["owed"].copy()
        if self.private:
            return False
        self._ledger.restore(state["record"])
        client_states = {client: part(state, f"client{client}") for client in range(self.config.clients)}
        return self._hosts.restore({client: saved for client, saved in client_states.items() if saved})

    def close(self) -> None:
        """Stop the clients, and close their environments."""
        self._hosts.close()
        self._template.close()


def _described_spaces(owner: Any) -> tuple[str, str]:
    return spaces.describe(owner.observation_space), spaces.describe(owner.action_space)
