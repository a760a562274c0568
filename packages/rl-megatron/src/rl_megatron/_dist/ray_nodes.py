"""Which nodes of a Ray cluster get which ranks and servers. It needs no Ray."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from rl_megatron._config import Layout
from rl_megatron._dist.launcher import NoRoom


class Bundle(NamedTuple):
    """So many of one node's devices."""

    node: str
    devices: int


@dataclass(frozen=True)
class Demand:
    """What a job needs, in the cluster's kind of device.

    Attributes:
        kind: Ray's name for it, "GPU" or "CPU".
    """

    kind: str
    layout: Layout
    per_rank: int = 1
    servers: int = 0
    per_server: int = 1

    def place(self, nodes: Mapping[str, int], state: str = "") -> tuple[list[Bundle], list[Bundle]]:
        """The ranks' bundles in rank order, and the servers', from each node's number of devices.

        TP is the fastest axis, so a TP group is inside a node if each has whole groups. The ranks
        take the largest nodes, and the servers the smallest that will do.
        """
        left = dict(nodes)
        servers = []
        for _ in range(self.servers):
            fitting = [node for node in left if left[node] >= self.per_server]
            if not fitting:
                raise self._shortage(nodes, state, 0)
            node = min(fitting, key=left.__getitem__)
            left[node] -= self.per_server
            servers.append(Bundle(node, self.per_server))
        group = self.layout.tp * self.per_rank
        missing = self.layout.world_size * self.per_rank
        ranks = []
        for node in sorted(left, key=left.__getitem__, reverse=True):
            if taken := min(missing, left[node] // group * group):
                ranks.append(Bundle(node, taken))
                missing -= taken
        if missing:
            raise self._shortage(nodes, state, self.layout.world_size - missing // self.per_rank)
        return ranks, servers

    def _shortage(self, nodes: Mapping[str, int], state: str, room: int) -> NoRoom:
        layout = self.layout
        sizes = f"--dp {layout.dp} --tp {layout.tp} --cp {layout.cp} --pp {layout.pp}"
        needs = f"{sizes} needs {layout.world_size * self.per_rank} {self.kind}s"
        if self.per_rank > 1:
            needs += f" (OMP_NUM_THREADS is {self.per_rank})"
        if layout.tp > 1:
            needs += f", {layout.tp * self.per_rank} to a node or a multiple of that"
        if self.servers:
            needs += f", and each of {self.servers} servers {self.per_server} more on one node"
        counts = sorted(filter(None, nodes.values()), reverse=True)
        spread = f" ({' + '.join(map(str, counts))} by node)" if len(counts) > 1 else ""
        return NoRoom(f"{needs}, but the Ray cluster has {sum(counts)}{state}{spread}", room)
