"""Drives the repository's compose file, as a project of its own on a free port."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import time
import uuid
from pathlib import Path
from typing import Any, Callable

ROOT = Path(__file__).resolve().parents[2]


def wait_until(what: str, condition: Callable[[], bool], seconds: float = 90) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise AssertionError(f"waited {seconds}s for {what}")
        time.sleep(0.2)


def compose_program() -> list[str]:
    if subprocess.run(["docker", "compose", "version"], capture_output=True).returncode == 0:
        return ["docker", "compose"]
    if shutil.which("docker-compose"):
        return ["docker-compose"]
    raise RuntimeError("install Compose: neither `docker compose` nor `docker-compose` is here")


def docker(*args: str) -> str:
    return subprocess.check_output(["docker", *args], text=True, timeout=60)


class Compose:
    def __init__(self, *options: str) -> None:
        project = f"creel-test-{uuid.uuid4().hex[:8]}"
        file = str(ROOT / "docker-compose.yml")
        self.command = [*compose_program(), "--project-name", project, "--file", file, *options]
        self.env = {**os.environ, "CREEL_PORT": "0", "CREEL_STANDBY_PORT": "0"}

    def run(self, *args: str) -> None:
        """Runs a Compose command, showing its output."""
        subprocess.run([*self.command, *args], env=self.env, stdin=subprocess.DEVNULL, check=True)

    def output(self, *args: str) -> str:
        return subprocess.check_output(
            [*self.command, *args], env=self.env, stdin=subprocess.DEVNULL, text=True, timeout=180
        ).strip()

    def exec(self, service: str, *command: str) -> str:
        return self.output("exec", "-T", service, *command)

    def inspect(self, service: str) -> Any:
        container = self.output("ps", "-q", service)
        return json.loads(docker("inspect", container))[0]

    def up(self, *healthy: str) -> None:
        """Starts every service, and waits for the health checks of those named."""
        self.run("up", "--detach")
        for service in healthy:
            wait_until(
                f"{service} to be healthy",
                lambda name=service: self.inspect(name)["State"]["Health"]["Status"] == "healthy",
            )

    def remove(self) -> None:
        self.run("down", "--volumes", "--remove-orphans", "--rmi", "local")
