"""Where clients run: in this process, in others beside it, or on Ray."""

import os
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

import gymnasium

from safegym.agents.federated.client import Client, ClientReply, ClientSpec, RoundRequest
from safegym.core.errors import InputError, summarise
from safegym.core.types import Tensors
from safegym.rollout.cluster import die_with, join

#: By the index of each client that was asked: its reply, or in words why there is none.
Replies = dict[int, ClientReply | str]

_LATE = "it came late"
_DIED = "its process died"


class _ClientGroup:
    """The clients that live in one process."""

    def __init__(self) -> None:
        self._clients: dict[int, Client] = {}

    def build(self, index: int, spec: ClientSpec, state: Tensors | None, registration: Any) -> bool:
        """Build a client anew, from its last ``state`` if it has one, and return whether it goes on exactly.

        ``registration`` is Gymnasium's entry for its environment, which a new process lacks if the user made it.
        """
        if registration:
            gymnasium.registry.setdefault(registration.id, registration)
        if index in self._clients:
            self._clients.pop(index).close()
        self._clients[index] = Client(spec)
        return self._clients[index].set_state(state) if state else True

    def train_round(self, index: int, request: RoundRequest) -> ClientReply | str:
        try:
            return self._clients[index].train_round(request)
        except InputError:
            raise
        except Exception as error:
            return f"it failed with {summarise(error)[:200]}"

    def close(self) -> None:
        for client in self._clients.values():
            client.close()


_WORKER_CLIENTS = _ClientGroup()  # It is used in worker processes only.


def _call_in_worker(method: Callable[..., Any], *arguments: Any) -> Any:
    return method(_WORKER_CLIENTS, *arguments)


class _HostLostError(Exception):
    """A host has died or must be stopped, with all its clients."""


class _Host(Protocol):
    """A process that holds a ``_ClientGroup``."""

    def call(self, timeout: float | None, method: Callable[..., Any], *arguments: Any) -> Any:
        """Call a method of ``_ClientGroup`` there, and wait up to ``timeout`` seconds for its result."""

    def close(self) -> None:
        """Close the clients, or end their process."""


class _LocalHost:
    """This process. It cannot stop a client, so it finds one late only once that has returned."""

    def __init__(self) -> None:
        self._clients = _ClientGroup()

    def call(self, timeout: float | None, method: Callable[..., Any], *arguments: Any) -> Any:
        start = time.monotonic()
        result = method(self._clients, *arguments)
        if timeout and time.monotonic() - start > timeout:
            return _LATE
        return result

    def close(self) -> None:
        self._clients.close()


class _ProcessHost:
    """A process on this machine."""

    def __init__(self) -> None:
        from joblib.externals.loky import ProcessPoolExecutor

        one_thread = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        self._pool = ProcessPoolExecutor(1, initializer=die_with, initargs=(os.getpid(),), env=one_thread)

    def call(self, timeout: float | None, method: Callable[..., Any], *arguments: Any) -> Any:
        from concurrent.futures.process import BrokenProcessPool

        try:
            return self._pool.submit(_call_in_worker, method, *arguments).result(timeout)
        except TimeoutError:
            raise _HostLostError(_LATE) from None
        except BrokenProcessPool:
            raise _HostLostError(_DIED) from None

    def close(self) -> None:
        self._pool.shutdown(kill_workers=True)


class _RayHost:
    """An actor on a Ray cluster."""

    def __init__(self, ray: Any) -> None:
        # Being local, this class is sent by value, and so it loads before safegym is on the actor's path.
        class Worker:
            def extend_path(self, paths: list[str]) -> None:
                sys.path.extend(path for path in paths if path not in sys.path)

            def call(self, pickled_call: bytes) -> Any:
                import ray.cloudpickle

                function, *arguments = ray.cloudpickle.loads(pickled_call)  # Only now can the user's modules be found.
                return function(*arguments)

        self._ray = ray
        self._actor = ray.remote(num_cpus=0)(Worker).options(scheduling_strategy="SPREAD").remote()
        self._actor.extend_path.remote([os.path.abspath(path) for path in sys.path])

    def call(self, timeout: float | None, method: Callable[..., Any], *arguments: Any) -> Any:
        errors = self._ray.exceptions
        pickled_call = self._ray.cloudpickle.dumps((_call_in_worker, method, *arguments))
        try:
            return self._ray.get(self._actor.call.remote(pickled_call), timeout=timeout)
        except errors.RayTaskError as error:
            raise error.cause from None
        except errors.GetTimeoutError:
            raise _HostLostError(_LATE) from None
        except errors.RayError:
            raise _HostLostError(_DIED) from None

    def close(self) -> None:
        self._ray.kill(self._actor)


class Hosts:
    """Runs the clients' rounds. Client ``i`` lives on host ``i % workers``, and both are started when first needed.

    A client whose round fails or is late is built again from its state before that round.

    Args:
        specs: The spec of each client.
        workers: The number of processes. With 0 the clients run in this one.
        ray_address: ``HOST:PORT`` of a Ray cluster to start those processes on.
        deadline: The seconds that a client has for a round.

    Attributes:
        states: By index, each client's state after its last complete round.
    """

    def __init__(self, specs: Sequence[ClientSpec], workers: int, ray_address: str | None, deadline: float) -> None:
        self.states: dict[int, Tensors] = {}
        self._specs = specs
        self._deadline = deadline
        self._workers = min(workers, len(specs))
        self._num_hosts = max(self._workers, 1)
        self._hosts: dict[int, _Host] = {}
        self._ready: set[int] = set()  # The clients that are built, and are in the state that ``states`` records.
        self._ray: Any = None
        self._has_joined_ray = False
        if ray_address:
            self._ray, self._has_joined_ray = join(ray_address)

    def restore(self, states: dict[int, Tensors]) -> bool:
        """Build the clients of a checkpoint, and return whether all go on exactly."""
        self.states = states
        self._ready = set(states)
        is_exact = [self._build(client) for client in states]
        return all(is_exact)

    def run_round(self, requests: Mapping[int, RoundRequest]) -> Replies:
        """Send each client its request, and return the replies in the order of the clients."""
        if not self._workers:
            return self._run_on_host(0, requests)
        threads = ThreadPoolExecutor(self._workers)
        replies: Replies = {}
        try:
            for host_replies in threads.map(lambda host: self._run_on_host(host, requests), range(self._workers)):
                replies |= host_replies
        finally:
            threads.shutdown(wait=False)
        return {client: replies[client] for client in sorted(replies)}

    def _run_on_host(self, host_index: int, requests: Mapping[int, RoundRequest]) -> Replies:
        """Run the clients of one host in turn."""
        residents = range(host_index, len(self._specs), self._num_hosts)
        replies: Replies = {}
        for client, request in requests.items():
            if client not in residents:
                continue
            try:
                if client not in self._ready:
                    self._build(client)
                reply = self._host(host_index).call(self._deadline, _ClientGroup.train_round, client, request)
            except _HostLostError as reason:
                reply = str(reason)
                self._hosts.pop(host_index).close()
                self._ready.difference_update(residents)
            if isinstance(reply, ClientReply):
                self.states[client] = reply.state
                self._ready.add(client)
            else:
                self._ready.discard(client)
            replies[client] = reply
        return replies

    def _build(self, client: int) -> bool:
        spec = self._specs[client]
        host = self._host(client % self._num_hosts)
        registration = gymnasium.registry.get(spec.job.spec.name)
        return host.call(None, _ClientGroup.build, client, spec, self.states.get(client), registration)

    def _host(self, index: int) -> _Host:
        if index not in self._hosts:
            self._hosts[index] = self._start_host()
        return self._hosts[index]

    def _start_host(self) -> _Host:
        if self._ray:
            return _RayHost(self._ray)
        return _ProcessHost() if self._workers else _LocalHost()

    def close(self) -> None:
        """Stop all hosts, and leave any cluster that was joined for them."""
        self._specs = ()  # Or a thread that is still running a round would start a host again.
        for host in list(self._hosts.values()):
            host.close()
        if self._has_joined_ray:
            self._ray.shutdown()
