"""Workers: on a Ray cluster that is running (none is ever started, or looked for), or in processes here."""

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


def join(address: str) -> tuple[Any, bool]:
    """Return the module ``ray``, and whether this call joined, and so is to leave."""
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
    parts = re.fullmatch(r"\[?([\w.:-]+?)\]?:(\d{1,5})", head)
    if not parts or int(parts[2]) > 65535:
        raise InputError(f"give the Ray cluster's head as HOST:PORT, such as 127.0.0.1:6379, not {head!r}")
    try:
        with socket.create_connection((parts[1], int(parts[2])), timeout=5) as probe:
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
    """For a worker process, which would otherwise outlive a parent that is killed."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
