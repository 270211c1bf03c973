"""Workers: on a Ray cluster that is running (none is ever started, or looked for), or in processes here."""

import ipaddress
import logging
import os
import re
import socket
import threading
import time
from typing import Any

from safegym.core.errors import InputError, summarise
from safegym.core.options import require_extra


def join(address: str) -> tuple[Any, bool]:
    """The module ``ray``, and whether this call joined, and so is to leave."""
    require_extra("ray", "ray", "a Ray cluster")
    if not (parts := re.fullmatch(r"\[?([\w.:-]+?)\]?:(\d{1,5})", address)) or int(parts[2]) > 65535:
        raise InputError(f"give the Ray cluster's head as HOST:PORT, such as 127.0.0.1:6379, not {address!r}")
    try:  # Ray itself would try for minutes.
        with socket.create_connection((parts[1], int(parts[2])), timeout=5) as probe:
            own = probe.getsockname()[0]
    except OSError as error:
        raise InputError(f"no Ray cluster answers at {address}: {error.strerror or error}") from None
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if ipaddress.ip_address(own).is_loopback:  # Or Ray finds this machine's address by a route to a public one.
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    import ray

    if joins := not ray.is_initialized():
        try:
            ray.init(address, _node_ip_address=own, log_to_driver=False, logging_level=logging.ERROR)
        except (ConnectionError, RuntimeError, ValueError) as error:
            raise InputError(f"cannot join the Ray cluster at {address}: {summarise(error)[:300]}") from None
    return ray, joins


def die_with(parent: int) -> None:
    """For a worker process, which would otherwise outlive a parent that is killed."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
