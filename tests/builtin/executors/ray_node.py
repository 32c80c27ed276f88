"""Starts one node for test_ray.py: `python ray_node.py CPUS GPUS [HEAD_ADDRESS]`.

`ray start` swaps 127.0.0.1 for an address that it finds by routing to a public one, and with
that turned off it refuses to start a second node.
"""

import signal
import socket
import sys

from ray._private.node import Node
from ray._private.parameter import RayParams

assert [name for _, name in socket.if_nameindex()] == ["lo"]
cpus, gpus, *address = sys.argv[1:]
head = {
    "no_monitor": True,
    # A dead node is noticed in 2 s, not 15.
    "_system_config": {"health_check_initial_delay_ms": 0, "health_check_period_ms": 400},
}
parameters = RayParams(
    node_ip_address="127.0.0.1",
    num_cpus=int(cpus),
    num_gpus=int(gpus),
    object_store_memory=80 * 2**20,
    include_dashboard=False,
    include_log_monitor=False,
    dashboard_agent_listen_port=0,
    min_worker_port=0,
    max_worker_port=0,
    **({"gcs_address": address[0]} if address else head),
)
node = Node(parameters, head=not address, shutdown_at_exit=False, spawn_reaper=False)
print("ready", node.gcs_address, flush=True)
signal.pause()
