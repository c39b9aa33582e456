"""Every call of each Hadoop's clients, and the `yarn` commands, on a cluster with a standby."""

from __future__ import annotations

import re
import subprocess
import unittest

from cluster import wait_until
from hadoop_site import JAVA8, SOURCES, Shell, Site, jars

CLI = "org.apache.hadoop.yarn.client.cli"
ANSWERED = {"getApplicationReport", "getApplications", "getClusterMetrics", "getClusterNodes"}
ANSWERED |= {"getQueueInfo", "getQueueUserAcls", "getNodeToLabels", "getLabelsToNodes"}
ANSWERED |= {"getClusterNodeLabels", "getNewApplication", "forceKillApplication"}
site: Site


def setUpModule() -> None:
    global site
    site = Site()
    site.start_hdfs("a")
    site.start_cluster("a", has_standby=True)
    site.compile(jars("27"), SOURCES / "Methods.java")


class Clients(unittest.TestCase):
    def call_all(self, shell: Shell, hadoop: str, app: str) -> dict[str, str]:
        java = f"{JAVA8}/bin/java" if hadoop < "33" else "java"
        printed = shell.run(*shell.java(jars(hadoop), "Methods", app, java=java))
        return dict(line.split(" ", 1) for line in printed.splitlines())

    def test_no_call_hangs_by_ticket_or_by_token_and_each_gets_past_the_standby(self) -> None:
        site.fail_over()
        alice = site.user("alice").use_yarn()
        app = alice.creel("submit", "--", "true").strip()
        alice.creel("wait", app)
        holder = Shell(site, None)
        del holder.env["HADOOP_CONF_DIR"]
        token = site.admin.ask("admin", "token", "create", "--user=alice")["token"]
        holder.env.update(CREEL_URL=site.urls, CREEL_TOKEN=token)
        holder.use_yarn()
        for hadoop in ["27", "32", "33", "35"]:
            for way, shell in [("ticket", alice), ("token", holder)]:
                with self.subTest(hadoop=hadoop, way=way):
                    outcomes = self.call_all(shell, hadoop, app)
                    self.assertGreater(len(outcomes), 30)
                    self.assertEqual(
                        {it: outcomes[it] for it in ANSWERED}, dict.fromkeys(ANSWERED, "ok")
                    )
                    self.assertIn("Creel", outcomes["submitReservation"])
                    # This call takes no token, so with no ticket the caller is this machine's root.
                    self.assertIn("admin" if shell is alice else "ok", outcomes["refreshQueues"])
                    self.assertNotIn("Standby", str(outcomes))

    def test_rmadmin_refreshes_the_queues(self) -> None:
        ops, file = site.user("ops").use_yarn(), site.path / "creel.toml"
        refresh = ops.java(jars("35"), f"{CLI}.RMAdminCLI", "-refreshQueues")
        before = file.read_text()
        file.write_text(f"{before}\n[queues.default]\n[queues.added]\n")
        ops.run(*refresh)
        self.assertIn("added", ops.creel("queues"))
        file.write_text(f"{before}\n[queues.added]\nwieght = 1\n")
        self.addCleanup(file.write_text, before)
        self.assertIn("wieght", ops.run(*refresh, code=255))

    def test_top_shows_what_runs(self) -> None:
        bob = site.user("bob").use_yarn()
        app = bob.creel("submit", "-n2", "--cpu=1", "--memory=2GiB", "--", "sleep", "600").strip()
        self.addCleanup(bob.creel, "kill", app)
        wait_until("both run", lambda: len(site.containers(app)) == 2)
        flags = ["-rows", "20", "-cols", "200", "-delay", "1"]
        screen = site.path / "top.log"
        command = bob.java(jars("35"), f"{CLI}.TopCLI", *flags)
        top = site.spawn(command, screen, env={**bob.env, "TERM": "xterm"}, stdin=subprocess.PIPE)
        wait_until(
            "it shows the application", lambda: app in site.log("top") or top.poll() is not None
        )
        top.communicate("q\n")
        shown = re.sub(r"\s+", " ", site.log("top"))
        for figures in [
            r"NodeManager\(s\): 1 total, 1 active",
            r"Applications: 1 running, \d+ submitted, 0 pending",
            r"Mem\(GB\): 3 available, 4 allocated, 0 pending",
            r"Containers: 3 allocated, 0 pending",
            rf"{app} bob",
        ]:
            self.assertRegex(shown, figures)
