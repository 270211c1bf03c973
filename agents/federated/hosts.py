"""Where clients run: in this process, in others beside it, or on Ray."""

import os
import sys
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import gymnasium

from safegym.agents.federated.client import Client, Recipe, Reply
from safegym.core.errors import InputError, summarise
from safegym.core.types import Array, Tensors
from safegym.rollout.cluster import die_with, join

LATE = "it came late"


class Site:
    """Some clients. One that has failed is built again from its last state."""

    def __init__(self) -> None:
        self._clients: dict[int, Client] = {}

    def build(self, index: int, recipe: Recipe, state: Tensors | None, registered: Any) -> bool:
        """Whether it goes on exactly. Another process knows nothing of an id that the user has ``registered``."""
        if registered:
            gymnasium.registry.setdefault(registered.id, registered)
        with suppress(KeyError):
            self._clients.pop(index).close()
        self._clients[index] = Client(recipe)
        return self._clients[index].set_state(state) if state else True

    def work(self, index: int, *task: Any) -> Reply | str:
        try:
            return self._clients[index].work(*task)
        except InputError:
            raise
        except Exception as error:
            return f"it failed with {summarise(error)[:200]}"

    def close(self) -> None:
        for client in self._clients.values():
            client.close()


_SITE = Site()  # Of a worker process.


def _in_worker(method: str, *arguments: Any) -> Any:
    return getattr(_SITE, method)(*arguments)


class _Lost(Exception):
    """A host is gone, or has been stopped, with all its clients."""


class _Here:
    """It cannot stop a client, so it finds one late only once that has returned."""

    def __init__(self) -> None:
        self._site = Site()

    def call(self, seconds: float | None, method: str, *arguments: Any) -> Any:
        start, answer = time.monotonic(), getattr(self._site, method)(*arguments)
        return LATE if seconds and time.monotonic() - start > seconds else answer

    def close(self) -> None:
        self._site.close()


class _Process:
    def __init__(self) -> None:
        from joblib.externals.loky import ProcessPoolExecutor

        threads = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        self._pool = ProcessPoolExecutor(1, initializer=die_with, initargs=(os.getpid(),), env=threads)

    def call(self, seconds: float | None, *task: Any) -> Any:
        from concurrent.futures.process import BrokenProcessPool

        try:
            return self._pool.submit(_in_worker, *task).result(seconds)
        except (TimeoutError, BrokenProcessPool) as error:
            raise _Lost(LATE if isinstance(error, TimeoutError) else "its process died") from None

    def close(self) -> None:
        self._pool.shutdown(kill_workers=True)


class _OnRay:
    def __init__(self, ray: Any) -> None:
        class Actor:
            def extend(self, paths: list[str]) -> None:
                sys.path.extend(one for one in paths if one not in sys.path)

            def call(self, packed: bytes) -> Any:
                import ray.cloudpickle

                function, *task = ray.cloudpickle.loads(packed)  # Only now can the user's modules be found.
                return function(*task)

        self._ray, self._actor = ray, ray.remote(num_cpus=0)(Actor).options(scheduling_strategy="SPREAD").remote()
        self._actor.extend.remote([os.path.abspath(one) for one in sys.path])

    def call(self, seconds: float | None, *task: Any) -> Any:
        errors = self._ray.exceptions
        try:
            return self._ray.get(
                self._actor.call.remote(self._ray.cloudpickle.dumps((_in_worker, *task))), timeout=seconds
            )
        except errors.RayTaskError as error:
            raise error.cause from None
        except errors.RayError as error:
            raise _Lost(LATE if isinstance(error, errors.GetTimeoutError) else "its process died") from None

    def close(self) -> None:
        self._ray.kill(self._actor)


class Hosts:
    """Client ``i`` lives on host ``i % workers``. A round that fails or is late leaves a client as it was before."""

    def __init__(self, recipes: Sequence[Recipe], workers: int, address: str | None, deadline: float) -> None:
        self.states: dict[int, Tensors] = {}
        self._recipes, self._deadline, self._built = recipes, deadline, set[int]()
        self._ray: Any
        self._ray, self._joined = join(address) if address else (None, False)
        self._workers, self._hosts = min(workers, len(recipes)), dict[int, Any]()

    def _host(self, place: int) -> Any:
        if place not in self._hosts:
            self._hosts[place] = _OnRay(self._ray) if self._ray else _Process() if self._workers else _Here()
        return self._hosts[place]

    def _build(self, index: int) -> bool:
        recipe, host = self._recipes[index], self._host(index % (self._workers or 1))
        registered = gymnasium.registry.get(recipe.job.spec.name)
        return host.call(None, "build", index, recipe, self.states.get(index), registered)

    def restore(self, states: dict[int, Tensors]) -> bool:
        """Whether all go on exactly."""
        self.states, self._built = states, {*states}
        return all([*map(self._build, states)])

    def _serve(self, place: int, tasks: Mapping[int, tuple[Array, int, bool]]) -> dict[int, Reply | str]:
        replies, count = dict[int, Reply | str](), self._workers or 1
        for index in (index for index in tasks if index % count == place):
            try:
                if index not in self._built:
                    self._build(index)
                replies[index] = self._host(place).call(self._deadline, "work", index, *tasks[index])
            except _Lost as why:
                replies[index] = str(why)
                self._hosts.pop(place).close()
                self._built.difference_update(range(place, len(self._recipes), count))
            if isinstance(reply := replies[index], Reply):
                self.states[index] = reply.state
                self._built.add(index)
            else:
                self._built.discard(index)
        return replies

    def work(self, tasks: Mapping[int, tuple[Array, int, bool]]) -> dict[int, Reply | str]:
        """Each client's reply, or why there is none."""
        if not self._workers:
            return self._serve(0, tasks)
        threads = ThreadPoolExecutor(self._workers)
        try:
            parts = [*threads.map(self._serve, range(self._workers), [tasks] * self._workers)]
        finally:
            threads.shutdown(wait=False)
        return dict(sorted(one for part in parts for one in part.items()))

    def close(self) -> None:
        self._recipes = ()  # Or a thread that is still serving would start a host again.
        for host in [*self._hosts.values()]:
            host.close()
        if self._joined:
            self._ray.shutdown()
