"""Replays the cases recorded from a real YARN, which are in the folder CREEL_TEST_DATA."""

from __future__ import annotations

import json
import os
import unittest
from pathlib import Path
from typing import Any

from cluster import Daemons, wait_until
from hadoop import Hadoop

RECORDING = Path(os.environ["CREEL_TEST_DATA"]) / "yarn-behaviour.json"


@unittest.skipUnless(RECORDING.exists(), f"there is no {RECORDING}")
class Replay(unittest.TestCase):
    def test_each_case_has_the_result_given_for_creel(self) -> None:
        recording = json.loads(RECORDING.read_text())
        self.cluster = Daemons('[scheduler]\nlocality_wait = "300ms"', nodes="")
        self.addCleanup(self.cluster.close)
        for node in recording["cluster"]["nodes"]:
            size = f"--resources=cpu:{node['vcores']};memory:{node['memory_mb']}"
            flags = [f"--advertise={node['name']}", f"--rack={node['rack']}", size]
            self.cluster.add_node(node["name"], "--yarn-listen=127.0.0.1:0", *flags)
        self.hadoop = Hadoop(self, self.cluster)
        self.master = self.hadoop.java("RawMaster")
        self.assertTrue(recording["cases"])
        for case in recording["cases"]:
            self.app, self.fillers, self.grants = self.send({"op": "begin"}), {}, {}
            with self.subTest(case["name"]):
                for step in case["steps"]:
                    self.take(step)
            for app in [self.app, *self.fillers.values()]:
                self.cluster.call("DELETE", f"/v1/apps/{app}")

    def send(self, step: Any) -> Any:
        print(json.dumps(step), file=self.master.stdin, flush=True)
        line = self.master.stdout.readline()
        self.assertTrue(line, self.hadoop.errors())
        return json.loads(line)

    def take(self, step: Any) -> None:
        if step["op"] == "fill":
            for node in step["nodes"]:
                ask = {"id": "all", "nodes": [node], "resources": {"memory": 8192}}
                self.fillers[node] = self.cluster.submit("filler", ask)
        elif step["op"] == "free":
            for node in step["nodes"]:
                self.cluster.call("DELETE", f"/v1/apps/{self.fillers.pop(node)}")
        elif step["op"] == "schedule":
            requests = lambda: self.cluster.get(f"/v1/apps/{self.app}/requests")["items"]  # noqa: E731
            wait_until("no wait is left", lambda: not any(it["widens_at"] for it in requests()))
        elif step["op"] == "allocate":
            self.allocate(step)

    def container(self, name: str) -> str:
        own = self.app.replace("application", "container_e01")
        special = {"never-granted": f"{own}_01_000099", "other-application": f"{own}9_01_000001"}
        return special.get(name) or list(self.grants)[int(name.removeprefix("grant:"))]

    def allocate(self, step: Any) -> None:
        reply = self.send(
            step | {"release": [self.container(it) for it in step.get("release", [])]}
        )
        if "error" in step:
            self.assertEqual(reply, {"class": step["error"]["class"]})
            return
        self.assertEqual(reply.get("response_id"), step["reply"]["response_id"], reply)
        self.grants.update({it["container"]: it for it in reply["allocated"]})
        completed = step["reply"].get("completed", [])
        self.assertEqual(
            reply["completed"],
            [it | {"container": self.container(it["container"])} for it in completed],
        )
        if "creel_total" in step:
            self.assert_granted(step["creel_total"])

    def assert_granted(self, total: list[Any]) -> None:
        left = list(self.grants.values())
        for wanted in total:
            alike = [
                it
                for it in left
                if all(it[name] == wanted[name] for name in ["allocation_request_id", "memory_mb"])
                and it["vcores"] == wanted.get("vcores", 1)
                and it["node"] in wanted.get("on", [it["node"]])
            ]
            self.assertEqual(len(alike), wanted["count"], (wanted, self.grants))
            left = [it for it in left if it not in alike]
        self.assertEqual(left, [])
