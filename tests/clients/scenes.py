"""Clusters with much going on, for the dashboard to show."""

from __future__ import annotations

import random
import uuid
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from cluster import ROOT, Cluster, wait_until

CONFIG = """
[timeouts]
node = "1h"
am = "1h"
unlaunched = "1h"
[queues.default]
max = "50%"
[queues.prod]
weight = 3
guaranteed = "50%"
[queues."prod.etl"]
guaranteed = "60%"
[queues."prod.web"]
guaranteed = "40%"
max = "40%"
[queues.research]
guaranteed = "25%"
max = "60%"
"""


def add_silent_nodes(cluster: Cluster, count: int, per_rack: int) -> None:
    """Nodes that register and do no more, which is enough to be granted on."""
    token = (cluster.path / "dev/node.token").read_text().strip()

    def register(number: int) -> None:
        node = {
            "name": f"worker{number:05}",
            "rack": f"/row{number // per_rack:03}",
            "address": "127.0.0.1",
            "port": 1,
            "offer": {"scalars": {"cpu": 32, "memory": 131072}},
        }
        body = {"node": node, "identity": str(uuid.uuid4()), "incarnation": str(uuid.uuid4())}
        cluster.call("POST", "/v1/nodes", {**body, "generation": 1, "boot_id": "b"}, token)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(register, range(count)))


def shell(code: str) -> Any:
    return {"command": ["sh", "-c", code], "stop_grace": "100ms"}


def make_busy(cluster: Cluster) -> dict[str, str]:
    """Returns the applications' IDs by name."""
    topology = ROOT / "tests/integration/four-gpus.xml"
    cluster.add_node("gpu1", "--rack=/rack1", f"--topology={topology}")
    add_silent_nodes(cluster, 160, 20)
    chance, apps = random.Random(1), {}

    def submit(name: str, user: str, queue: str, *asks: Any) -> None:
        apps[name] = cluster.submit(name, *asks, on_behalf_of=user, queue=queue)

    def on(*nodes: str) -> Any:
        return {"nodes": nodes, "relax_locality": False}

    def pinned(name: str, cpu: float, gpu: float) -> Any:
        size = {"cpu": cpu, "gpu": gpu, "memory": 256}
        return {"id": name, "resources": size, "exclusive_cpus": cpu >= 1, **on("gpu1")}

    submit("train-ranker", "carol", "research", pinned("workers", 2, 2))
    submit("embed-images", "dave", "default", pinned("encoder", 2, 1), pinned("probe", 0.5, 0.5))
    maps = [
        {
            "id": f"maps-{it}",
            "count": 5,
            "nodes": [f"node{it}"],
            "relax_to": "rack",
            "locality_wait": "0s",
        }
        for it in (1, 3)
    ]
    for ask in maps:
        ask["launch"] = shell("echo reading split $CREEL_INDEX; sleep 0.$CREEL_INDEX; echo done")
    talker = (
        f"echo waiting for maps; until [ -e {cluster.path}/go ]; do sleep 0.1; done; echo merged"
    )
    merge = {"id": "merge", "launch": shell(f"{talker}; sleep 600"), **on("node2")}
    large = {"id": "reduce", "count": 2, "resources": {"cpu": 1, "gpu": 4}}
    submit("nightly-etl", "alice", "etl", merge, *maps, large)
    for name, user, queue, rows in [
        ("clickstream", "alice", "etl", [0, 1, 2]),
        ("storefront", "bob", "web", [2, 3]),
        ("sweep", "erin", "research", [4, 5]),
        ("adhoc-report", "frank", "default", [0, 5, 6]),
    ]:
        asks = [
            {"id": f"part-{row}-{size}", "count": chance.randint(8, 17), "racks": [f"/row{row:03}"]}
            | {"resources": {"cpu": size, "memory": 3072 * size}, "relax_locality": False}
            for row in rows
            for size in (3, 8, 16)
        ]
        submit(name, user, queue, *asks)
    cluster.call("POST", "/v1/nodes/worker00071/drain", {})
    path = f"/v1/apps/{apps['nightly-etl']}/containers?state=completed"
    wait_until("the maps end", lambda: len(cluster.get(path)["items"]) == 10)
    return apps
