"""MinIO on loopback, and clusters whose store is one of its buckets."""

from __future__ import annotations

import contextlib
import json
import math
import os
import re
import secrets
import shutil
import socket
import subprocess
import tempfile
import threading
import urllib.error
from pathlib import Path
from typing import Any

from cluster import CREEL, DIRECT, Cluster, setting, wait_until
from minio import Minio, S3Error

PREFIX = "clusters/one"


def answers(url: str) -> bool:
    try:
        with DIRECT.open(url, timeout=10):
            return True
    except (urllib.error.URLError, ConnectionError):
        return False


class Server:
    def __init__(self) -> None:
        self.program = setting("CREEL_TEST_MINIO")
        self.folder = tempfile.TemporaryDirectory(prefix="creel-test-")
        self.key_id, self.key, self.port = "creel-test", secrets.token_hex(20), 0
        self.start()
        address = f"127.0.0.1:{self.port}"
        self.client = Minio(address, self.key_id, self.key, secure=False, region="us-east-1")

    def start(self) -> None:
        """After a stop, it comes back on the same port."""
        env = {"HOME": self.folder.name, "PATH": os.environ["PATH"]}
        env.update(MINIO_ROOT_USER=self.key_id, MINIO_ROOT_PASSWORD=self.key)
        env.update(MINIO_BROWSER="off", MINIO_CALLHOME_ENABLE="off", MINIO_UPDATE="off")
        log = Path(self.folder.name, "log")
        with log.open("w") as file:
            self.process = subprocess.Popen(
                [self.program, "server", f"--address=127.0.0.1:{self.port}", "data"],
                cwd=self.folder.name,
                env=env,
                stdout=file,
                stderr=file,
            )

        def address() -> re.Match[str] | None:
            if self.process.poll() is not None:
                raise AssertionError(f"MinIO did not start: {log.read_text()}")
            return re.search(r"API: (http://127\.0\.0\.1:(\d+))\s", log.read_text())

        try:
            found = wait_until("MinIO listens", address)
            wait_until("MinIO is ready", lambda: answers(f"{found[1]}/minio/health/cluster"))
        except BaseException:
            self.stop()
            raise
        self.port = int(found[2])

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()

    def close(self) -> None:
        self.stop()
        self.folder.cleanup()


class Bucket:
    def __init__(self, server: Server) -> None:
        self.server, self.name = server, f"creel-{secrets.token_hex(4)}"
        self.flag = f"--store=s3://{self.name}/{PREFIX}"
        server.client.make_bucket(self.name)

    def variables(self, port: int | None = None) -> dict[str, str]:
        return {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port or self.server.port}",
            "AWS_ACCESS_KEY_ID": self.server.key_id,
            "AWS_SECRET_ACCESS_KEY": self.server.key,
            "AWS_ALLOW_HTTP": "true",
        }

    def objects(self, prefix: str = "") -> dict[str, int]:
        """Each one's size."""
        found = self.server.client.list_objects(self.name, prefix, recursive=True)
        return {it.object_name: it.size for it in found}

    def packs(self) -> dict[str, int]:
        return self.objects(f"{PREFIX}/packs/")

    def has(self, content: bytes) -> bool:
        return any(content in self.read(name) for name in self.objects())

    def read(self, name: str) -> bytes:
        """Nothing, if it is gone: a new leader removes what the last one left half done."""
        try:
            return self.server.client.get_object(self.name, name).read()
        except S3Error as error:
            if error.code != "NoSuchKey":
                raise
            return b""


class Relay:
    """A way to the server that can lose its replies, which holds an upload at a known point."""

    def __init__(self, server: Server) -> None:
        self.server, self.allowance = server, math.inf
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.port = self.listener.getsockname()[1]
        self.sockets = [self.listener]
        self.has_lost_a_reply = False
        threading.Thread(target=self.accept, daemon=True).start()

    def lose_replies_after(self, bytes_sent: int) -> None:
        self.allowance = bytes_sent

    def accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                near = self.listener.accept()[0]
                far = socket.create_connection(("127.0.0.1", self.server.port))
                self.sockets += [near, far]
                for args in [(near, far, False), (far, near, True)]:
                    threading.Thread(target=self.carry, args=args, daemon=True).start()

    def carry(self, source: socket.socket, sink: socket.socket, is_reply: bool) -> None:
        with contextlib.suppress(OSError):
            while piece := source.recv(1 << 16):
                if not is_reply:
                    self.allowance -= len(piece)
                elif self.allowance < 0:
                    self.has_lost_a_reply = True
                    continue
                sink.sendall(piece)
            sink.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        for each in self.sockets:
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()


class BucketCluster(Cluster):
    """Only its resource managers have the bucket's keys, and its commands are a plain user's."""

    def __init__(self, variables: dict[str, str], *flags: str, config: str = "") -> None:
        self.variables = variables
        self.commands: list[subprocess.Popen[str]] = []
        super().__init__(config, *flags)
        self.env["CREEL_TOKEN"] = self.token_of("alice")

    def boot(self, *flags: str) -> str:
        self.env = {k: v for k, v in self.env.items() if not k.startswith(("AWS_", "CREEL_"))}
        self.env["XDG_CACHE_HOME"] = str(self.path / "cache")
        self.flags = flags
        url = self.start_rm(self.variables, "--listen=127.0.0.1:0", *flags)
        self.leader = self.processes[-1]
        return url

    def start_rm(self, variables: dict[str, str], *flags: str) -> str:
        plain = self.env
        self.env = {**plain, **variables}
        url = self.start("rm", "--log-level=debug", *flags)
        self.env = plain
        return url

    def add_standby(self, variables: dict[str, str], *flags: str) -> None:
        self.standby = self.start_rm(variables, "--listen=127.0.0.1:0", "--data-dir=other", *flags)
        self.env["CREEL_URL"] = self.url = f"{self.url},{self.standby}"

    def add_worker(self) -> None:
        self.add_node("node", "--resources=cpu:4;memory:8GiB")
        self.node = self.processes[-1]

    def kill(self, daemon: subprocess.Popen[str]) -> None:
        daemon.kill()
        daemon.communicate()
        self.processes.remove(daemon)

    def restart_rm(self, variables: dict[str, str]) -> None:
        self.kill(self.leader)
        self.start_rm(variables, f"--listen={self.url.removeprefix('http://')}", *self.flags)
        # Daemons are stopped last first, and a node needs it until the end.
        self.leader = self.processes.pop()
        self.processes.insert(0, self.leader)

    def fail_over(self) -> None:
        self.kill(self.leader)
        wait_until("the standby leads", lambda: answers(f"{self.standby}/readyz"))

    def remove_node(self) -> None:
        """With its files, so that whatever is fetched afterwards comes from the store."""
        self.node.terminate()
        self.node.communicate()
        self.processes.remove(self.node)
        shutil.rmtree(self.path / "node")

    def begin(self, *args: str) -> subprocess.Popen[str]:
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        command = subprocess.Popen([CREEL, *args], cwd=self.path, env=self.env, text=True, **pipes)
        self.commands.append(command)
        return command

    def run(self, *args: str, code: int = 0, stdin: str = "") -> tuple[str, str]:
        """Returns its stdout and stderr."""
        command = self.begin(*args)
        out, errors = command.communicate(stdin, timeout=90)
        if command.returncode != code:
            raise AssertionError(f"creel {args} exited with {command.returncode}: {out}{errors}")
        return out.strip(), errors

    def ask(self, *args: str) -> Any:
        return json.loads(self.run(*args, "--json")[0])

    def log(self) -> str:
        return (self.path / "log").read_text()

    def close(self) -> None:
        for command in self.commands:
            if command.returncode is None:
                command.kill()
                command.communicate()
        super().close()
