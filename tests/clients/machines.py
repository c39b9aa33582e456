"""Machines that are made of namespaces, and have no writable folder in common.

The namespaces have no names, and are held only by each machine's first process. So nothing is added
to this machine's own network or mounts, and they go even if the test is killed.
"""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
from pathlib import Path

from cluster import CREEL, wait_until

NAMESPACES = ["--net", "--mount", "--uts", "--ipc", "--pid"]
ENVIRONMENT = {"PATH": "/opt/bin:/usr/bin:/bin:/usr/sbin:/sbin", "LANG": "C.UTF-8"}
BOOT = """
root=$1 name=$2 creel=$3
mount --bind "$root" "$root"
cd "$root"
mkdir -p dev home old opt/bin proc root run sys var/lib
mkdir -m 1777 tmp var/tmp
for system in bin etc lib lib64 sbin usr; do
    if [ -L "/$system" ]; then
        cp -P "/$system" .
    elif [ -d "/$system" ]; then
        mkdir "$system"
        mount --bind -o ro "/$system" "$system"
    fi
done
touch opt/bin/creel
mount --bind -o ro "$creel" opt/bin/creel
mount --bind -o ro hosts etc/hosts
mount --rbind /sys sys
mount --rbind /dev dev
mount -t tmpfs tmpfs dev/shm
mount -t proc proc proc
pivot_root . old
umount --lazy /old
echo "$name" >/proc/sys/kernel/hostname
echo 0 >/proc/sys/net/ipv4/ip_forward
ip link set lo up
echo up
read -r _
"""


class Machine:
    """It has this machine's programs, read-only, and keeps all its other files in `root`."""

    def __init__(self, parent: Path, name: str, addresses: dict[str, str]) -> None:
        self.name, self.address, self.root = name, addresses[name], parent / name
        self.root.mkdir()
        hosts = {"localhost": "127.0.0.1", **addresses}
        (self.root / "hosts").write_text("".join(f"{at} {host}\n" for host, at in hosts.items()))
        boot = ["bash", "-euc", BOOT, "boot", self.root, name, Path(CREEL).resolve()]
        self.power = subprocess.Popen(
            ["unshare", *NAMESPACES, "--fork", "--kill-child", *boot],
            env=ENVIRONMENT,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self.daemons: list[subprocess.Popen[bytes]] = []
        if (said := self.power.stdout.readline()) != "up\n":
            said += self.power.communicate()[0]
            raise AssertionError(f"cannot make namespaces, as in an unprivileged container: {said}")
        pid = self.power.pid
        self.pid = int(Path(f"/proc/{pid}/task/{pid}/children").read_text())

    def enter(self, *command: str, uid: int = 0) -> list[str]:
        account = [f"--setuid={uid}", f"--setgid={uid}"]
        return ["nsenter", f"--target={self.pid}", *NAMESPACES, *account, *command]

    def attempt(self, *command: str, stdin: str = "") -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            self.enter(*command),
            env={**ENVIRONMENT, "HOME": "/root"},
            input=stdin,
            capture_output=True,
            text=True,
            timeout=60,
        )

    def run(self, *command: str, stdin: str = "") -> str:
        done = self.attempt(*command, stdin=stdin)
        if done.returncode != 0:
            raise AssertionError(f"{' '.join(command)} failed on {self.name}: {done.stderr}")
        return done.stdout

    def start(self, *args: str) -> None:
        """Starts a daemon of Creel's, and waits until it listens."""
        log = self.root / "log"
        with log.open("w") as file:
            daemon = subprocess.Popen(
                self.enter("creel", *args),
                env=ENVIRONMENT,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
            )
        self.daemons.append(daemon)
        wait_until(
            f"{self.name} listens",
            lambda: "listening on " in log.read_text() or daemon.poll() is not None,
        )
        if daemon.poll() is not None:
            raise AssertionError(f"creel {args[0]} did not start: {log.read_text()}")

    def connect(self, other: Machine) -> None:
        """Lays a cable, which is the only route that either has to the other."""
        ends = {self: f"to{other.pid}", other: f"to{self.pid}"}
        # Only from outside can both processes be named. Neither end is ever in this namespace.
        pair = [[end, "netns", str(machine.pid)] for machine, end in ends.items()]
        link = ["ip", "link", "add", *pair[0], "type", "veth", "peer", "name", *pair[1]]
        subprocess.run(link, env=ENVIRONMENT, check=True)
        for near, far in [(self, other), (other, self)]:
            near.run("ip", "address", "add", near.address, "peer", far.address, "dev", ends[near])
            near.run("ip", "link", "set", ends[near], "up")

    def reaches(self, other: Machine, port: int) -> bool:
        return self.attempt("bash", "-c", f": </dev/tcp/{other.address}/{port}").returncode == 0

    def bytes_sent(self) -> int:
        """Over its cables, as the kernel counts them."""
        rows = map(str.split, Path(f"/proc/{self.pid}/net/dev").read_text().splitlines())
        return sum(int(row[9]) for row in rows if row[0].startswith("to"))

    def destroy(self) -> None:
        """Kills all its processes at once, and deletes its files."""
        if self.power.poll() is None:
            os.kill(self.pid, signal.SIGKILL)
            self.power.communicate()
            for daemon in self.daemons:
                daemon.wait()
            shutil.rmtree(self.root)
