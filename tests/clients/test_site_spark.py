"""Spark in cluster mode, staged on a Kerberized HDFS, on nodes that share no folder."""

from __future__ import annotations

import json
import subprocess
import unittest
from collections.abc import Callable

from cluster import wait_until
from hadoop_site import QUICK_JVM, SOURCES, TOOLS, Shell, Site, jars

SPARK = TOOLS / "hadoop35/pyspark"
COUNTS = {"TO": 2000, "BE": 2000, "OR": 1000, "NOT": 1000}
SETTINGS = {
    "spark.master": "yarn",
    "spark.submit.deployMode": "cluster",
    "spark.yarn.jars": f"local:{jars('35')}",
    "spark.pyspark.python": "./environment/bin/python",
    "spark.driver.memory": "600m",
    "spark.executor.memory": "600m",
    "spark.driver.extraJavaOptions": QUICK_JVM,
    "spark.executor.extraJavaOptions": QUICK_JVM,
    "spark.yarn.maxAppAttempts": 1,
    "spark.dynamicAllocation.enabled": "true",
    "spark.dynamicAllocation.maxExecutors": 1,
    "spark.dynamicAllocation.executorIdleTimeout": "3s",
    "spark.dynamicAllocation.shuffleTracking.timeout": "3s",
}
Client = subprocess.Popen[str]
site: Site
alice: Shell


def setUpModule() -> None:
    global site, alice
    site = Site()
    site.start_hdfs("b")
    site.start_cluster("ab", has_standby=True)
    alice = site.user("alice").use_yarn()
    alice.env.update(SPARK_HOME=str(SPARK), SPARK_SUBMIT_OPTS=QUICK_JVM)
    (alice.home / "words").write_text("to be or not to be\n" * 1000)
    alice.hdfs("-put", "words", "/words")
    alice.run("/usr/bin/python3", "-m", "venv", "--without-pip", "venv")
    [packages] = alice.home.glob("venv/lib/*/site-packages")
    (packages / "packed.py").write_text("shout = str.upper\n")
    alice.run(TOOLS / "venv_pack/bin/venv-pack", "-p", "venv", "-o", "venv.tar.gz")


class Spark(unittest.TestCase):
    def submit(self, result: str, *flags: str, **more: str) -> Client:
        settings = SETTINGS | {name.replace("_", "."): value for name, value in more.items()}
        pairs = [it for name, value in settings.items() for it in ["--conf", f"{name}={value}"]]
        before = site.newest_app()
        job = [SOURCES / "site_job.py", "hdfs:///words", result, "hdfs:///gate"]
        archive = ["--archives", "venv.tar.gz#environment"]
        client = alice.start(SPARK / "bin/spark-submit", *pairs, *archive, *flags, *job)
        is_new = lambda: (site.newest_app() or {}).get("id") != (before or {}).get("id")  # noqa: E731
        self.wait(client, "it is submitted", is_new)
        self.app = site.newest_app()["id"]
        return client

    def wait(self, client: Client, what: str, condition: Callable[[], bool]) -> None:
        wait_until(
            what, lambda: condition() or (client.poll() is not None and alice.finish(client)), 240
        )

    def wait_until_idle(self, client: Client) -> None:
        self.wait(client, "it is midway", lambda: "midway" in alice.creel("logs", self.app))
        is_idle = lambda: all(it["state"] == "completed" for it in site.containers(self.app))  # noqa: E731
        self.wait(client, "its executor is given back", is_idle)

    def assert_counts(self, client: Client, result: str) -> None:
        alice.hdfs("-rm", "-r", "/gate")
        alice.finish(client)
        self.assertEqual(json.loads(alice.hdfs("-cat", f"{result}/part-00000")), COUNTS)

    def test_it_counts_beside_its_data_with_a_packed_venv_through_the_leaders_death(self) -> None:
        alice.hdfs("-mkdir", "-p", "/gate")
        client = self.submit("/counted")
        self.wait_until_idle(client)
        self.assertEqual({it["node"] for it in site.containers(self.app)}, {"b"})
        site.fail_over()
        self.assert_counts(client, "/counted")
        self.assertGreater(len(site.containers(self.app)), 1)
        self.assertEqual(alice.ask("status", self.app)["user"], "alice")

    def test_its_external_shuffle_fails_at_once_until_a_node_runs_it(self) -> None:
        client = self.submit("/never", spark_shuffle_service_enabled="true")
        self.assertIn("spark_shuffle", alice.finish(client, code=1))
        self.assertIn("spark_shuffle", alice.creel("why", self.app))
        self.assertLessEqual(len(site.containers(self.app)), 2)

        # It listens on every address, so one machine can have only one.
        main = "org.apache.spark.deploy.ExternalShuffleService"
        command = f"java {QUICK_JVM} -cp '{jars('35')}' {main}"
        site.add_node("c", f"--aux-service=spark_shuffle={command}")
        self.addCleanup(site.stop_node, "c")
        alice.hdfs("-mkdir", "-p", "/gate")
        for node in "ab":
            site.admin.creel("admin", "drain", node)
            self.addCleanup(site.admin.creel, "admin", "undrain", node)
        client = self.submit("/shuffled", spark_shuffle_service_enabled="true")
        self.wait_until_idle(client)
        self.assert_counts(client, "/shuffled")
        # The next executor read what the first had written, which was not worked out again.
        log = alice.creel("logs", self.app, "--stream=stderr")
        self.assertEqual(log.count("Submitting 1 missing tasks from ShuffleMapStage"), 1)
        self.assertGreater(len(site.containers(self.app)), 1)
