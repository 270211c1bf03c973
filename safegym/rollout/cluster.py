"""Helpers for parallel workers, which run on a Ray cluster or in local processes.

safegym only joins a cluster whose address it is given. It never starts one or searches for one.
"""

import ipaddress
import logging
import os
import re
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from safegym.core.errors import InputError, summarise
from safegym.core.options import require_extra

_HOST_AND_PORT = re.compile(r"\[?(?P<host>[\w.:-]+?)\]?:(?P<port>\d{1,5})")
_HIGHEST_PORT = 65535
_CONNECT_SECONDS = 5


def join(address: str) -> tuple[Any, bool]:
    """Connect to the Ray cluster whose head is at ``address``, given as ``HOST:PORT``.

    Returns:
        The module ``ray``, and whether this call made the connection. If it did, the caller must shut Ray down.
    """
    require_extra("ray", "ray", "a Ray cluster")
    local_address = _local_address_towards(address)
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    import ray

    if ray.is_initialized():
        return ray, False
    is_loopback = ipaddress.ip_address(local_address).is_loopback
    try:
        with _on_loopback() if is_loopback else nullcontext():
            ray.init(address, _node_ip_address=local_address, log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, RuntimeError, ValueError) as error:
        advice = " (if its nodes are not on loopback, give the address that ray start printed)" if is_loopback else ""
        raise InputError(f"cannot join the Ray cluster at {address}: {summarise(error)[:300]}{advice}") from None
    return ray, True


def _local_address_towards(head: str) -> str:
    """Return the address from which this machine reaches the head. Ray would wait minutes for one that is absent."""
    address = _HOST_AND_PORT.fullmatch(head)
    if not address or int(address["port"]) > _HIGHEST_PORT:
        raise InputError(f"give the Ray cluster's head as HOST:PORT, such as 127.0.0.1:6379, not {head!r}")
    try:
        with socket.create_connection((address["host"], int(address["port"])), timeout=_CONNECT_SECONDS) as probe:
            return str(probe.getsockname()[0])
    except OSError as error:
        raise InputError(f"no Ray cluster answers at {head}: {error.strerror or error}") from None


@contextmanager
def _on_loopback() -> Iterator[None]:
    """Keep Ray from swapping a loopback address for the one by which this machine reaches the internet.

    Ray reads ``RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER`` into a constant when it is imported, which may have happened long
    ago, so the constant itself is set. Once Ray has joined, it keeps to the address that it joined with.
    """
    from ray._private import ray_constants

    earlier = ray_constants.ENABLE_RAY_CLUSTER
    ray_constants.ENABLE_RAY_CLUSTER = False
    try:
        yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = earlier


def die_with(parent: int) -> None:
    """End this worker process once the process with the id ``parent`` has gone, so that it is not left orphaned."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
