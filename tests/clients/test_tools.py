"""PyPI's yarn-api-client and Prometheus's own parser, unmodified."""

from __future__ import annotations

import unittest
from typing import Any

import requests
from cluster import Cluster, wait_until
from prometheus_client.parser import text_string_to_metric_families
from requests.auth import HTTPBasicAuth
from yarn_api_client import ResourceManager
from yarn_api_client.errors import APIError

CONFIG = """
[queues.default]
[queues.prod]
guaranteed = "50%"
max_app_priority = 10
[queues."prod.etl"]
guaranteed = "100%"
"""


class Tools(unittest.TestCase):
    def setUp(self) -> None:
        self.cluster = Cluster(CONFIG, "--nodes=2")
        self.addCleanup(self.cluster.close)

    def client(self, user: str) -> ResourceManager:
        auth = HTTPBasicAuth(user, self.cluster.token_of(user))
        return ResourceManager([self.cluster.url], auth=auth)

    def test_yarn_api_client_runs_an_application_from_start_to_kill(self) -> None:
        yarn = self.client("alice")
        self.assertEqual(yarn.cluster_information().data["clusterInfo"]["haState"], "ACTIVE")
        self.assertEqual(yarn.cluster_applications().data, {"apps": {}})
        node = yarn.cluster_nodes(states=["RUNNING"]).data["nodes"]["node"][0]
        self.assertEqual(yarn.cluster_node(node["id"]).data["node"]["availMemoryMB"], 8192)

        app = yarn.cluster_new_application().data["application-id"]
        yarn.cluster_submit_application(
            {
                "application-id": app,
                "application-name": "nightly",
                "application-type": "SPARK",
                "application-tags": {"tag": ["Team:Data"]},
                "queue": "etl",
                "resource": {"memory": 1024, "vCores": 2},
                "am-container-spec": {"commands": {"command": "sleep 600"}},
            }
        )
        path = f"/v1/apps/{app}/containers?state=running"
        container = wait_until("it runs", lambda: self.cluster.get(path)["items"])[0]["id"]
        found = yarn.cluster_applications(states=["ACCEPTED"], application_tags=["team:data"])
        self.assertEqual([it["id"] for it in found.data["apps"]["app"]], [app])
        self.assertEqual(yarn.cluster_application(app).data["app"]["allocatedVCores"], 2)
        self.assertEqual(yarn.cluster_metrics().data["clusterMetrics"]["allocatedMB"], 1024)
        counts = yarn.cluster_application_statistics(["ACCEPTED"], ["spark"]).data
        self.assertEqual(counts["appStatInfo"]["statItem"][0]["count"], 1)

        partition = yarn.cluster_queue_partition(yarn.cluster_scheduler_queue("etl"), "")
        self.assertEqual(partition["absoluteUsedCapacity"], 25.0)
        self.assertFalse(yarn.cluster_scheduler_queue_availability(partition, 20))

        attempts = yarn.cluster_application_attempts(app).data["appAttempts"]["appAttempt"]
        attempt = attempts[0]["appAttemptId"]
        info = yarn.cluster_application_attempt_info(app, attempt).data
        self.assertEqual(info["appAttempt"]["amContainerId"], container)
        live = yarn.cluster_application_attempt_containers(app, attempt).data["container"]
        self.assertEqual([it["containerId"] for it in live], [container])
        one = yarn.cluster_application_attempt_container_info(app, attempt, container).data
        self.assertEqual(one["container"]["containerState"], "RUNNING")

        self.assertEqual(yarn.cluster_change_application_priority(app, 99).data, {"priority": 10})
        self.assertEqual(yarn.cluster_get_application_priority(app).data, {"priority": 10})
        yarn.cluster_change_application_queue(app, "default")
        self.assertEqual(yarn.cluster_get_application_queue(app).data, {"queue": "root.default"})
        expiry = "2100-01-01T00:00:00.000+0000"
        yarn.cluster_update_application_timeout(app, "LIFETIME", expiry)
        timeout = yarn.cluster_application_timeout(app, "LIFETIME").data["timeout"]
        self.assertEqual(timeout["expiryTime"], expiry)

        yarn.cluster_container_signal(container, "FORCEFUL_SHUTDOWN")
        wait_until("it restarts", lambda: self.cluster.get(f"/v1/apps/{app}")["attempt"] != attempt)
        with self.assertRaisesRegex(APIError, "403"):
            self.client("mallory").cluster_application_kill(app)
        yarn.cluster_application_kill(app)
        self.assertEqual(yarn.cluster_application_state(app).data, {"state": "KILLED"})
        with self.assertRaisesRegex(APIError, "401"):
            ResourceManager([self.cluster.url]).cluster_metrics()

    def scrape(self, url: str) -> dict[str, Any]:
        reply = requests.get(
            f"{url}/metrics", headers={"Authorization": f"Bearer {self.cluster.token}"}
        )
        return {family.name: family for family in text_string_to_metric_families(reply.text)}

    def test_prometheus_parses_both_daemons(self) -> None:
        node = self.cluster.add_node("extra")
        self.cluster.creel("run", "-n", "3", "--node=extra", "--strict", "--", "true")
        families = {**self.scrape(node), **self.scrape(self.cluster.url)}
        self.assertEqual({it.type for it in families.values()}, {"counter", "gauge", "histogram"})
        grants = {it.labels["locality"]: it.value for it in families["creel_grants"].samples}
        self.assertEqual(grants, {"node": 3, "rack": 0, "any": 0})
        for name in ["creel_grant_wait_seconds", "creel_node_launch_seconds"]:
            last = [it for it in families[name].samples if it.labels.get("le") == "+Inf"]
            self.assertEqual([it.value for it in last], [3])
