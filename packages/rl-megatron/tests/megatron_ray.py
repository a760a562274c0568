"""A real Ray cluster on this machine, which contacts nothing beyond loopback.

As a script it is that cluster: it starts a node for each argument, and lasts until stdin closes.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil


def _offline(home):
    # Even with statistics off, Ray asks three clouds' metadata servers unless this file exists.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    return {
        "HOME": str(home),
        "RAY_TMPDIR": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "",  # or it reports that statistics are off
        # The node's address is then loopback, and not that of a socket towards a public one.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RES_OPTIONS": "attempts:0",  # torch's store would ask a name server for its peer's name
        "RAY_AUTH_MODE": "token",
        "RAY_memory_monitor_refresh_ms": "0",  # on a busy machine it would kill the test's actors
        "RAY_enable_worker_prestart": "0",
        "OMP_NUM_THREADS": "1",
    }


class Cluster:
    """`environment` leads a process to it. Each of `nodes` has the options of one."""

    def __init__(self, *nodes):
        # Not under tmp_path: Ray's sockets lie inside, and their paths have a limit.
        self._home = tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True)
        self.environment = _offline(Path(self._home.name))
        self._process = psutil.Popen(
            [sys.executable, __file__, *map(json.dumps, nodes)],
            env=os.environ | self.environment,
            cwd=self._home.name,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        try:
            found = json.loads(next(x for x in self._process.stdout if x.startswith(b"{")))
        except BaseException:
            self.close()
            raise
        self.environment["RAY_ADDRESS"] = found["address"]
        self.dashboard = f"http://{found['dashboard']}"
        self._nodes = [[psutil.Process(pid) for pid in pids] for pids in found["nodes"]]

    def processes(self, node):
        return [y for x in self._nodes[node] for y in (x, *x.children(recursive=True))]

    def kill_node(self, node):
        """As a loss of power would, with all that runs there."""
        _kill(self.processes(node))

    def close(self):
        _kill([*self._process.children(recursive=True), self._process])
        self._process.communicate()
        self._home.cleanup()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


def _kill(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def main():
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    common = {"node_ip_address": "127.0.0.1", "object_store_memory": 80 << 20}
    common |= {"include_dashboard": False, "dashboard_port": 0, "dashboard_agent_listen_port": 0}
    nodes = [cluster.add_node(**common | json.loads(options)) for options in sys.argv[1:]]
    pids = [[x.process.pid for some in node.all_processes.values() for x in some] for node in nodes]
    found = {"address": cluster.address, "dashboard": cluster.webui_url, "nodes": pids}
    print(json.dumps(found), flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    main()
