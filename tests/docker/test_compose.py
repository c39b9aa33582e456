"""The Compose cluster, used as docs/docker.md describes. Run it with `make test-docker`."""

from __future__ import annotations

import atexit
import json
import signal
import unittest
import urllib.request
from typing import Any

from compose import Compose, wait_until

RACKS = {"node1": "/rack1", "node2": "/rack1", "node3": "/rack2"}
HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))

# TERM then cleans up, as Ctrl-C does.
signal.signal(signal.SIGTERM, signal.default_int_handler)


class ComposeCluster(unittest.TestCase):
    @classmethod
    def setUpClass(cls) -> None:
        cls.compose = Compose()
        # unittest skips its clean-ups on Ctrl-C.
        atexit.register(cls.compose.remove)
        cls.compose.run("build", "--force-rm")
        try:
            cls.start()
        except Exception:
            cls.compose.run("logs", "--tail=50")
            raise
        cls.token = cls.compose.exec("rm", "cat", "/var/lib/creel/admin.token")

    @classmethod
    def start(cls) -> None:
        cls.compose.up("rm", *RACKS)
        cls.url = "http://" + cls.compose.output("port", "rm", "8088")

    def fetch(self, path: str, body: Any = None) -> str:
        request = urllib.request.Request(
            self.url + path,
            data=None if body is None else json.dumps(body).encode(),
            headers={"Authorization": f"Bearer {self.token}", "Content-Type": "application/json"},
        )
        with HTTP.open(request, timeout=30) as reply:
            return reply.read().decode()

    def call(self, path: str, body: Any = None) -> Any:
        return json.loads(self.fetch(path, body))

    def run_job(self, places: dict[str, Any], script: str) -> dict[str, Any]:
        """Runs the script once in each place, strictly, and gives the containers by request ID."""
        app = "/v1/apps/" + self.call("/v1/apps", {"name": "compose-test"})["id"]
        launch = {"command": ["sh", "-c", script]}
        asks = [
            {"id": name, "relax_locality": False, "launch": launch, **place}
            for name, place in places.items()
        ]
        self.assertEqual(self.call(f"{app}/allocate", {"ask": asks})["warnings"], [])
        wait_until(
            "the job's containers to end",
            lambda: len(self.call(f"{app}/allocate", {})["completed"]) == len(places),
        )
        self.call(f"{app}/finish", {"status": "succeeded"})
        containers = self.call(f"{app}/containers")["items"]
        for container in containers:
            self.assertEqual((container["reason"], container["exit_code"]), ("exited", 0))
        return {container["request_id"]: container for container in containers}

    def log(self, container: Any, stream: str = "stdout") -> str:
        return self.fetch(f"/v1/containers/{container['id']}/logs?stream={stream}")

    def test_three_nodes_join_on_two_racks(self) -> None:
        nodes = self.call("/v1/nodes?state=running")["items"]
        self.assertEqual({node["name"]: node["rack"] for node in nodes}, RACKS)

    def test_only_the_resource_manager_is_published_and_only_on_loopback(self) -> None:
        published = []
        for service in ["rm", *RACKS]:
            for port, bindings in self.compose.inspect(service)["NetworkSettings"]["Ports"].items():
                published += [(service, port, binding["HostIp"]) for binding in bindings or []]
        self.assertEqual(published, [("rm", "8088/tcp", "127.0.0.1")])

    def test_a_strict_job_runs_across_the_containers_and_its_logs_come_back(self) -> None:
        places = {node: {"nodes": [node]} for node in RACKS} | {"rack": {"racks": ["/rack2"]}}
        # The kernel's host name shows which Docker container really ran the task.
        ran = self.run_job(places, 'uname -n; echo "$CREEL_NODE_RACK" >&2')
        expected = {node: (node, "node") for node in RACKS} | {"rack": ("node3", "rack")}
        for request, (node, locality) in expected.items():
            container = ran[request]
            self.assertEqual((container["node"], container["locality"]), (node, locality))
            self.assertEqual(self.log(container), f"{node}\n")
            self.assertEqual(self.log(container, "stderr"), f"{RACKS[node]}\n")
        printed = self.compose.exec(
            "rm", "as-admin", "creel", "logs", "--stream=stdout", ran["node2"]["id"]
        )
        self.assertEqual(printed, "node2")

    def test_nodes_get_only_the_join_token_and_tasks_cannot_read_it(self) -> None:
        names = ["(", "-name", "*.token", "-o", "-name", "creel.db*", ")"]
        for node in RACKS:
            found = self.compose.exec(node, "find", "/var/lib", *names)
            self.assertEqual(found, "/var/lib/creel-join/node.token")
        script = "echo $USER; test -r /var/lib/creel-join/node.token || echo unreadable"
        ran = self.run_job({"task": {"nodes": ["node1"]}}, script)
        self.assertEqual(self.log(ran["task"]), "admin\nunreadable\n")

    def test_the_example_counts_words_where_they_are_stored(self) -> None:
        texts = "/usr/share/perl5/Debconf"
        example = ["python3", "/usr/share/creel/examples/wordcount.py", "--strict", "--json"]
        report = json.loads(self.compose.exec("rm", "as-admin", *example, texts))
        text = self.compose.exec("rm", "find", texts, "-type", "f", "-exec", "cat", "{}", "+")
        self.assertEqual(report["words"], len(text.split()))
        self.assertGreater(len({split["node"] for split in report["splits"]}), 1)
        for split in report["splits"]:
            self.assertIn(split["node"], split["stored_on"])

    def test_volumes_keep_tokens_history_and_logs_for_new_containers(self) -> None:
        before = self.run_job({"task": {"nodes": ["node3"]}}, "echo before")["task"]
        self.compose.run("down")
        self.start()
        self.assertEqual(self.log(before), "before\n")
        after = self.run_job({node: {"nodes": [node]} for node in RACKS}, "uname -n")
        self.assertEqual([self.log(after[node]).strip() for node in RACKS], list(RACKS))
