"""Skein and dask-yarn, on Hadoop 3.2.0, staged on a Kerberized HDFS."""

from __future__ import annotations

import unittest

from hadoop_site import JAVA8, SOURCES, TOOLS, Shell, Site, jars

DASK = TOOLS / "dask_yarn"
SPECIFICATION = """
name: greeting
services:
  greeter:
    resources: {memory: 128 MiB, vcores: 1}
    files: {name.txt: name.txt}
    script: echo hello $(cat name.txt)
"""
site: Site
alice: Shell


def setUpModule() -> None:
    global site, alice
    site = Site()
    site.start_hdfs(yarn_application_classpath=f"$HADOOP_CONF_DIR,{jars('32')}")
    site.start_cluster("")
    for node in "ab":
        site.add_node(node, JAVA_HOME=str(JAVA8))
    site.renew_nodes_settings()
    site.superuser.hdfs("-mkdir", "-p", "/user/alice")
    site.superuser.hdfs("-chown", "alice", "/user/alice")
    alice = site.user("alice").use_yarn()
    # It stands in for Hadoop's script, which Skein asks for `classpath --glob`.
    classpath = [alice.env["HADOOP_CONF_DIR"], *map(str, TOOLS.glob("hadoop32/pyspark/jars/*"))]
    (alice.home / "yarn").write_text(f"#!/bin/sh\necho {':'.join(classpath)}\n")
    (alice.home / "yarn").chmod(0o755)
    alice.env["PATH"] = f"{alice.home}:{JAVA8}/bin:{alice.env['PATH']}"
    alice.env["JAVA_HOME"] = str(JAVA8)


class Dask(unittest.TestCase):
    def test_skein_runs_a_service_and_its_own_log_files_are_kept(self) -> None:
        (alice.home / "name.txt").write_text("world")
        (alice.home / "app.yaml").write_text(SPECIFICATION)
        app = alice.run(DASK / "bin/skein", "application", "submit", "app.yaml").strip()
        alice.creel("wait", app)
        [greeter] = site.containers(app)
        self.assertEqual(alice.creel("logs", greeter["id"], "--file=greeter.log"), "hello world\n")
        self.assertIn("application.master.log", alice.creel("logs", app, "--list"))

    def test_dask_yarn_sums_on_both_nodes(self) -> None:
        printed = alice.run(DASK / "bin/python", SOURCES / "dask_job.py", f"venv://{DASK}")
        self.assertIn(f"total {sum(it * it for it in range(100))}\n", printed)
        app = site.newest_app()["id"]
        alice.creel("wait", app)
        self.assertEqual({it["node"] for it in site.containers(app)}, {"a", "b"})
