"""Two Ray nodes on loopback alone. Prints the address, kills a node when it reads a line, and ends with its input."""

import os
import sys
import tempfile

os.environ |= {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Take loopback as the address, and look for no other.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_health_check_period_ms": "500",
    "RAY_health_check_initial_delay_ms": "0",
    "RAY_health_check_failure_threshold": "3",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
}

if __name__ == "__main__":
    from ray._private import accelerators, node
    from ray.cluster_utils import Cluster

    # Even with the dashboard and the statistics off, this process would ask cloud metadata servers where it is.
    node.Node.start_api_server = lambda *_, **__: None
    accelerators.get_all_accelerator_resource_names = list
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["RAY_TMPDIR"] = scratch
        own = {"num_cpus": 1, "node_ip_address": "127.0.0.1", "include_dashboard": False, "include_log_monitor": False}
        cluster = Cluster(initialize_head=True, head_node_args=own | {"no_monitor": True})
        second = cluster.add_node(**own)
        print(cluster.address, flush=True)
        for _ in sys.stdin:
            cluster.remove_node(second, allow_graceful=False)
        cluster.shutdown()
