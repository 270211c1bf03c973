"""The learner: rounds in which some clients' updates are checked, combined and sent back. All are simulated here."""

import dataclasses
import json
import math
from collections import Counter
from contextlib import closing
from typing import Any

import numpy as np

from safegym.agents.federated import review
from safegym.agents.federated.client import Client, Recipe, Reply
from safegym.agents.federated.config import FederatedConfig
from safegym.agents.federated.hosts import Hosts
from safegym.agents.parts.fixed_scale import random_rows, scale_of
from safegym.agents.parts.policy import NetworkPolicy
from safegym.agents.parts.privacy_claim import claim
from safegym.core import spaces
from safegym.core.errors import InputError, RunError
from safegym.core.options import configure
from safegym.core.policy import Snapshot
from safegym.core.seeds import MAX_SEED
from safegym.core.tensors import nest, part
from safegym.core.types import Array, Tensors
from safegym.maths.aggregation import aggregate
from safegym.maths.compression import size_of, with_feedback
from safegym.privacy.accounting import sgd_epsilon, sgd_noise
from safegym.privacy.noise import Noise
from safegym.rollout.assessment import Assessment
from safegym.rollout.learner import Job

_MOST_IDLE = 20  #: Rounds in a row without a step, after which the training has failed.
_WEIGHT_BYTES = 4
_PERSONAL = "A client's limits were checked for its own policy, which --set client=N plays, and not for the shared one."
_LARGEST = 1e12  #: Of an entry of an update. Beyond it the next round's sums would overflow.


class Federated:
    """FedAvg (McMahan et al., 2017) over clients that each run ``ppo-lag``, and so each hold the limits themselves."""

    takes_gaps = True
    Config, keeps_last, free_options = FederatedConfig, True, ("workers", "ray", "deadline")

    def __init__(self, job: Job, **options: Any) -> None:
        (given := configure(FederatedConfig, options, "agent")).check()
        with closing(job.spec.make()) as env:
            space, masked = (
                env.observation_space,
                spaces.mask_slice(env.observation_space, env.action_space) is not None,
            )
        if spaces.is_text(space):
            raise InputError(spaces.NO_TEXT)
        self.job, self.config = job, (config := given.filled(job.spec, masked))
        if given.patience:
            raise InputError("patience would draw one client's actor anew behind the others' backs: leave it out")
        self.config = config = dataclasses.replace(config, patience=0.0)
        self.constrained, self.private, own = bool(job.limits), config.epsilon is not None, config.of_client()
        turn = config.local_iterations * own["num_envs"] * own["rollout_steps"] * own["action_repeat"]
        self._stride = turn * config.each_round
        self._rounds = math.ceil((job.steps or given.default_steps(job.spec, masked)) / self._stride)
        self.steps, self.total_steps = 0, self._rounds * self._stride
        self._shared_rounds = self._rounds
        if config.personal == "fine-tune":
            self._shared_rounds = max(self._rounds - math.ceil(config.fine_tuning * self._rounds), 1)
        scale, published = (
            scale_of(np.concatenate([random_rows(job.spec, job.seed, name) for name in ("random", "noop")]), space),
            job.spec.built_traits().client_options,
        )
        usual: list[Any] = [published(at) if published else {} for at in range(config.clients)]
        settings = [
            config.environments[at % len(config.environments)] if config.environments else usual[at]
            for at in range(config.clients)
        ]
        jobs = [
            dataclasses.replace(
                job,
                spec=job.spec.shifted(one),
                steps=self._rounds * turn,
                seed=(job.seed + (at + 1) * 7_919_993) % MAX_SEED,
                runs=None,
            )
            for at, one in enumerate(settings)
        ]
        self._recipes = [
            Recipe(one, config, (scale.mean, scale.scale), at >= config.clients - config.byzantine)
            for at, one in enumerate(jobs)
        ]
        self._model = Client(
            Recipe(dataclasses.replace(job, steps=turn, runs=None), config, (scale.mean, scale.scale), False)
        )
        for recipe in self._recipes[: len(config.environments) or 1]:
            with closing(recipe.job.spec.make()) as env:
                if [*map(spaces.describe, (env.observation_space, env.action_space))] != [
                    *map(spaces.describe, (space, self._model.action_space))
                ]:
                    raise InputError("every client's environment must have the spaces of the one that is named")
        if not (size := self._model.codec.size):
            raise InputError("with personal=head and no hidden layer, nothing would be shared")
        reached = 4 * size / (size_of(self._model.codec.encode(np.ones(size))) + _WEIGHT_BYTES)
        if config.compression and reached < config.compression_ratio:
            raise InputError(
                f"{config.compression} shrinks this actor {reached:.3g} times at most: lower compression_ratio"
            )
        self._weights, self._owed = self._model.weights, np.zeros(self._model.codec.size, np.float32)
        self._weighs = config.weighted and config.aggregator == "mean" and self.constrained and not self.private
        self._totals, self._dropped = Counter[str](), dict[str, Counter[str]]()
        self._claim: tuple[dict[str, Any], list[str]] = {}, []
        if config.epsilon is not None:  # A secure sum shows who took part, so sampling buys it nothing.
            rate = 1.0 if config.secure else config.participation
            self._multiplier = sgd_noise(config.epsilon, rate, self._rounds, config.delta)
            spent = sgd_epsilon(rate, self._multiplier, self._rounds, config.delta)
            self._claim = claim(config, spent, "all of each client's episodes", config.clients)
        self._hosts = Hosts(self._recipes, config.workers, config.ray, config.deadline)

    @property
    def facts(self) -> dict[str, Any]:
        """A private run tells nothing of who took part."""
        if self.private:
            return self._claim[0] | {"rounds": self._rounds, "noise_multiplier": self._multiplier}
        counts = {name: self._totals[name] for name in ("bytes_up", "bytes_down", "skipped_rounds")}
        return {"rounds": self._rounds, **counts, "dropped": self._dropped}

    @property
    def caveats(self) -> list[str]:
        own = (
            f"These are the shared policy's figures in the environment as it is named. The {self.config.clients} "
            "clients are simulated."
        )
        return [own, *[_PERSONAL] * bool(self.config.personal), *self._claim[1]]

    def iterate(self) -> dict[str, float | None]:
        config, number = self.config, self.steps // self._stride
        rng, noise = (
            np.random.default_rng([self.job.seed, number]),
            Noise([self.job.seed, number] if config.seeded_noise else None),
        )
        chosen = np.sort(rng.permutation(config.clients)[: config.each_round]).tolist()
        if self.private and not config.secure:
            chosen = np.flatnonzero(noise.uniform(config.clients) < config.participation).tolist()
        lost, tuning = rng.random(config.clients) < config.dropout, number >= self._shared_rounds
        begun = {
            at
            for at, own in self._hosts.states.items()
            if own["steps"] > self._shared_rounds * self._stride // config.each_round
        }
        replies = self._hosts.work({at: (self._weights, number, at in begun) for at in chosen})
        self.steps += self._stride
        if not tuning:
            updates = {at: self._checked(at, "it dropped out" if lost[at] else replies[at]) for at in chosen}
            arrived, due = sum(one is not None for one in updates.values()), [at for at in chosen if not lost[at]]
            if self.private:  # One that fails sends zeros, or its data could decide whether a secure sum opens.
                idle = bool(due) and not arrived
                updates |= {at: np.zeros_like(self._owed) for at in due if updates[at] is None}
            elif idle := arrived < config.fewest:
                self._totals["skipped_rounds"] += 1
            self._totals["idle"] = (self._totals["idle"] + 1) * idle
            if self.private or not idle:
                self._combine(updates, {at: one.weight for at, one in replies.items() if isinstance(one, Reply)}, noise)
        if self._totals["idle"] >= min(_MOST_IDLE, self._shared_rounds):
            why = sum(self._dropped.values(), Counter[str]()).most_common(1)
            raise RunError(f"{self._totals['idle']} rounds in a row had too few updates. Most often, {why[0][0]}")
        return {} if self.private else self._row({at: one for at, one in replies.items() if isinstance(one, Reply)})

    def _checked(self, client: int, reply: Reply | str) -> Array | None:
        if isinstance(reply, Reply):
            self._totals["bytes_up"] += (
                0 if self.config.secure else size_of(reply.message) + _WEIGHT_BYTES * self._weighs
            )
            try:
                update = np.asarray(self._model.codec.decode(reply.message), np.float32)
            except (ValueError, IndexError, TypeError, StopIteration):
                update = np.zeros(0, np.float32)
            if update.shape != self._owed.shape:
                reply = "it had the wrong shape"
            elif not ((np.abs(update) < _LARGEST).all() and 1 <= reply.weight < _LARGEST):
                reply = "it held NaN, or a number beyond 1e12"
            else:
                return update
        self._dropped.setdefault(str(client), Counter())[reply] += 1
        self._totals["dropped"] += 1
        return None

    def _combine(self, updates: dict[int, Array | None], weights: dict[int, float], noise: Noise) -> None:
        config, arrived = self.config, {at: one for at, one in updates.items() if one is not None}
        honest = [one for at, one in arrived.items() if not self._recipes[at].lies]
        for at in (at for at in arrived if self._recipes[at].lies and config.lie == "collusion" and honest):
            # They know the honest updates, and all stay just within their spread (Baruch et al., 2019).
            arrived[at] = np.mean(honest, axis=0) - self._recipes[at].lie_scale * np.std(honest, axis=0)
        if self.private:
            arrived = {
                at: one * config.update_clip / max(float(np.linalg.norm(one.astype(np.float64))), config.update_clip)
                for at, one in arrived.items()
            }
            step = self._sum([arrived.get(at) for at in updates])
            step = step + self._multiplier * config.update_clip * noise.normal(len(step))
            step = step / (config.participation * config.clients)  # The number that took part is secret.
        elif config.aggregator == "mean":  # The weight is one more entry, so that a secure sum hides it too.
            rows = {at: np.append(one, 1.0) * (weights[at] if self._weighs else 1) for at, one in arrived.items()}
            step = self._sum([rows.get(at) for at in updates])
            step = step[:-1] / step[-1]
        else:
            step = aggregate(config.aggregator, np.array([*arrived.values()]), config.liars_allowed)
        codec = self._model.codec
        message = with_feedback(codec, step, self._owed) if config.compression else codec.encode(step)
        self._totals["bytes_down"] += size_of(message) * config.clients  # One that sits out must still catch up.
        self._weights[self._model.shared] += codec.decode(message)

    def _sum(self, updates: list[Array | None]) -> Array:
        present = [one for one in updates if one is not None]
        if len(present) < self.config.fewest:  # Only a private round goes on, with its noise alone.
            return np.zeros(len(self._owed))
        if not self.config.secure:
            return np.sum(present, axis=0)
        from safegym.privacy import secure

        total, sent = secure.exchange(
            [None if one is None else secure.to_ring(one) for one in updates], self.config.fewest
        )
        self._totals["bytes_up"] += sum(memoryview(one).nbytes for one in sent)
        return secure.from_ring(total)

    def _row(self, replies: dict[int, Reply]) -> dict[str, float | None]:
        rows = [one.row for at, one in replies.items() if not self._recipes[at].lies]

        def over(name: str, combine: Any) -> float | None:
            known = [row[name] for row in rows if row.get(name) is not None]
            return float(combine(known)) if known else None

        row = {name: over(name, np.mean) for name in ("return", "cost", "multiplier", "entropy", *self.job.limits)}
        row |= {
            "episodes": over("episodes", sum),
            "violations": over("violations", sum),
            "worst_cost": over("worst_cost", max),
        }
        return row | {
            "dropped": self._totals["dropped"],
            "bytes": self._totals["bytes_up"] + self._totals["bytes_down"],
        }

    def _snapshot(self, weights: Array) -> Snapshot:
        self._model.weights = weights
        return self._model.snapshot()

    def snapshot(self) -> Snapshot:
        """With heads of their own, the shared policy has the median of those."""
        shared, personal, weights = self._model.shared, self.config.personal, self._weights
        own = {at: state["optimiser.weights"] for at, state in self._hosts.states.items()} if personal else {}
        if personal == "head" and own:
            own = {at: np.where(shared, weights, one) for at, one in own.items()}
            weights = np.where(shared, weights, np.median([*own.values()], axis=0))
        whole = self._snapshot(weights)
        clients = {
            str(at): self._snapshot(own.get(at, weights)).tensors for at in range(self.config.clients * bool(personal))
        }
        return Snapshot(whole.tensors | nest(clients=nest(**clients)), whole.description | {"clients": len(clients)})

    @staticmethod
    def load(snapshot: Snapshot) -> NetworkPolicy:
        policy, count = NetworkPolicy(snapshot), snapshot.description["clients"]
        policy.clients = [
            NetworkPolicy(Snapshot(part(snapshot.tensors, f"clients.{at}"), snapshot.description))
            for at in range(count)
        ]
        policy.caveats = [_PERSONAL] * bool(count)
        for own in policy.clients:
            own.samples = snapshot.description.get("samples", False)
        return policy

    def review(self, policy: NetworkPolicy, episodes: int) -> dict[str, Assessment]:
        if self.private:
            return {"clients": review.withheld(self.job)}
        return {"clients": review.of_clients(self.job, self._recipes, policy, episodes, self.facts)}

    def get_state(self) -> Tensors:
        """A private run's holds nothing of the clients, which then resume with new episodes and optimisers."""
        own = {"steps": np.array(self.steps), "weights": self._weights.copy(), "owed": self._owed.copy()}
        if self.private:
            return own
        record = np.frombuffer(json.dumps([self._totals, self._dropped]).encode(), np.uint8).copy()
        return own | {"record": record} | nest(**{f"client{at}": state for at, state in self._hosts.states.items()})

    def set_state(self, state: Tensors) -> bool:
        self.steps, self._weights, self._owed = int(state["steps"]), state["weights"].copy(), state["owed"].copy()
        if self.private:
            return False
        totals, dropped = json.loads(state["record"].tobytes())
        self._totals, self._dropped = Counter(totals), {client: Counter(own) for client, own in dropped.items()}
        return self._hosts.restore(
            {at: own for at in range(self.config.clients) if (own := part(state, f"client{at}"))}
        )

    def close(self) -> None:
        self._hosts.close()
        self._model.close()
