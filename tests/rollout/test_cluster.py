"""Which addresses Ray would use to join a local cluster. Ray is stopped before it dials or listens."""

import socket

import pytest

from safegym.rollout import cluster


class Stopped(Exception):
    pass


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_a_local_cluster_is_joined_on_loopback_though_ray_was_imported_first(host, monkeypatch):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    from ray._private import node, ray_constants, services

    def stop(parameters, **_):
        raise Stopped(parameters.gcs_address, parameters.node_ip_address)

    monkeypatch.setattr(node, "Node", stop)
    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", True)  # As an import on Linux leaves it.
    monkeypatch.setattr(services, "node_ip_address_from_perspective", lambda *_: "outward")
    assert services.resolve_ip_for_localhost(host) == "outward"
    with socket.create_server(("127.0.0.1", 0)) as head:
        port = head.getsockname()[1]
        with pytest.raises(Stopped) as stopped:
            cluster.join(f"{host}:{port}")
    assert stopped.value.args == (f"127.0.0.1:{port}", "127.0.0.1")
    assert ray_constants.ENABLE_RAY_CLUSTER  # The user's own clusters are left as Ray would have them.
