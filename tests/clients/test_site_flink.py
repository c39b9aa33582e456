"""Flink, staged on a Kerberized HDFS, on two nodes that share no folder."""

from __future__ import annotations

import json
import unittest

from cluster import wait_until
from hadoop_site import QUICK_JVM, SOURCES, TOOLS, Shell, Site

FLINK = TOOLS / "flink/pyflink"
TOTAL = f"{sum(it * it for it in range(1, 1001))}\n"
site: Site
alice: Shell


def setUpModule() -> None:
    global site, alice
    site = Site()
    wanted = ["hadoop-client-api", "hadoop-client-runtime"]
    hadoop = [str(jar) for it in wanted for jar in TOOLS.glob(f"hadoop35/pyspark/jars/{it}-*")]
    site.start_hdfs(yarn_application_classpath=",".join(["$HADOOP_CONF_DIR", *hadoop]))
    site.start_cluster(has_standby=True)
    site.renew_nodes_settings()
    site.compile(f"{FLINK}/lib/*", SOURCES / "Summing.java")
    site.superuser.hdfs("-mkdir", "-p", "/user/alice")
    site.superuser.hdfs("-chown", "alice", "/user/alice")
    alice = site.user("alice").use_yarn()
    alice.run("jar", "cfe", "job.jar", "Summing", "-C", site.classes, ".")
    lines = (FLINK / "conf/config.yaml").read_text().splitlines()
    [opens] = [it.split(": ", 1)[1] for it in lines if it.lstrip().startswith("all:")]
    settings = {
        "env.java.opts.all": f"{opens} {QUICK_JVM}",
        "jobmanager.memory.process.size": "1g",
        "taskmanager.memory.process.size": "1500m",
        "yarn.application-attempts": 2,
    }
    conf = alice.home / "flink"
    conf.mkdir()
    rows = [f"{name}: {json.dumps(value)}\n" for name, value in settings.items()]
    (conf / "config.yaml").write_text("".join(rows))
    for file in FLINK.glob("conf/log4j*"):
        (conf / file.name).write_bytes(file.read_bytes())
    alice.env.update(FLINK_CONF_DIR=str(conf), FLINK_LOG_DIR=str(alice.home))
    alice.env["HADOOP_CLASSPATH"] = ":".join([alice.env["HADOOP_CONF_DIR"], *hadoop])


class Flink(unittest.TestCase):
    def setUp(self) -> None:
        alice.hdfs("-touchz", "/gate")

    def wait_at_the_gate(self, app: str, times: int = 1) -> None:
        def is_there() -> bool:
            if alice.ask("status", app)["state"] not in ["accepted", "running"]:
                self.fail(site.report())
            alice.creel("logs", app)
            return alice.errors.count("at the gate") >= times

        wait_until("a task is at the gate", is_there, 240)

    def test_an_application_outlives_its_master(self) -> None:
        alice.run(FLINK / "bin/flink", "run", "-t", "yarn-application", "job.jar", "hdfs:///first")
        app = site.newest_app()["id"]
        self.wait_at_the_gate(app)
        master = next(
            it
            for it in alice.ask("status", app, "--all")["containers"]
            if it["request_id"] == "creel:am"
        )
        alice.creel("signal", master["id"], "KILL")
        self.wait_at_the_gate(app, times=2)
        self.assertRegex(alice.ask("status", app)["attempt"], "_000002$")
        alice.hdfs("-rm", "/gate")
        alice.creel("wait", app)
        self.assertEqual(alice.hdfs("-cat", "/first/*/part-*"), TOTAL)

    def test_a_job_in_a_session_runs_through_the_leaders_death(self) -> None:
        alice.run(FLINK / "bin/yarn-session.sh", "--detached")
        app = site.newest_app()["id"]
        self.addCleanup(alice.creel, "kill", app)
        session = ["-t", "yarn-session", f"-Dyarn.application.id={app}"]
        client = alice.start(FLINK / "bin/flink", "run", *session, "job.jar", "hdfs:///second")
        self.wait_at_the_gate(app)
        site.fail_over()
        alice.hdfs("-rm", "/gate")
        alice.finish(client)
        self.assertEqual(alice.hdfs("-cat", "/second/*/part-*"), TOTAL)
        # This one needs another container, from the new leader.
        alice.run(FLINK / "bin/flink", "run", *session, "-p2", "job.jar", "hdfs:///third")
        self.assertEqual(alice.hdfs("-cat", "/third/*/part-*"), TOTAL)
