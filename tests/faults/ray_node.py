"""`python -m tests.faults.ray_node FOLDER CPUS [HEAD]`: one Ray node on loopback. Prints its id and its head.

`ray start` will not do. Even with its dashboard and usage reports turned off, it runs a module that asks the
clouds' metadata addresses where it is. So this starts the node's processes without that server.
"""

import os
import sys

import psutil
from ray._private.node import Node
from ray._private.parameter import RayParams

from tests.faults.ray_cluster import end_family


class QuietNode(Node):
    def start_api_server(self, **options):
        self._webui_url = None


def main(folder, cpus, head=None):
    quick_to_notice = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}
    own = {"gcs_address": head} if head else {"_system_config": quick_to_notice, "no_monitor": True}
    parameters = RayParams(
        node_ip_address="127.0.0.1",  # with this address, Ray listens on no other
        temp_dir=folder,
        num_cpus=int(cpus),
        num_gpus=len(os.environ["CUDA_VISIBLE_DEVICES"].replace(",", " ").split()),
        resources={"TPU": 0},  # a node with a TPU would ask the metadata server about it
        object_store_memory=80 << 20,
        include_dashboard=False,
        include_log_monitor=False,
        node_manager_port=0,
        min_worker_port=0,
        max_worker_port=0,
        dashboard_agent_listen_port=0,
        **own,
    )
    node = QuietNode(parameters, head=not head)
    print(node.node_id, node.gcs_address, flush=True)
    sys.stdin.read()  # until the tests have gone, however they went
    end_family(psutil.Process())


if __name__ == "__main__":
    main(*sys.argv[1:])
