"""Types the commands of docs/tutorial.md at a laptop that can reach only the resource manager."""

from __future__ import annotations

import json
import os
import re
import shutil
import tempfile
import unittest
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pexpect
from cluster import ROOT, wait_until
from machines import ENVIRONMENT, Machine

RM = "rm.example.com"
ADDRESSES = {RM: "192.0.2.1", "laptop": "192.0.2.2", "node1": "192.0.2.11", "node2": "192.0.2.12"}
UID, HOME = 1000, "/home/alice"
PROMPT = re.compile(r"(?:\w+@\w+:~)?\$ ")


@dataclass
class Step:
    heading: str
    prompt: str
    command: str
    shown: list[str]


def read_blocks(page: str) -> list[list[Step]]:
    blocks = []
    for section in page.split("\n## "):
        heading = section.partition("\n")[0]
        for block in re.findall(r"^```\w*\n(.*?)^```", section, re.MULTILINE | re.DOTALL):
            steps: list[Step] = []
            for line in block.splitlines():
                if prompt := PROMPT.match(line):
                    steps.append(Step(heading, prompt[0], line[prompt.end() :], []))
                elif steps[-1].command.endswith("\\"):
                    steps[-1].command += f"\n{line}"
                else:
                    steps[-1].shown.append(line)
            blocks.append(steps)
    return blocks


def outline(text: str) -> str:
    """Without what differs between runs: figures, their units, and the widths of columns."""
    text = re.sub(r"(\d+m ?)?\d[\d.]*([KMGT]iB|B|ms|s)?", "0", text)
    return "".join(" ".join(line.split()) + "\n" for line in text.splitlines() if line.strip())


def is_as_shown(output: str, shown: list[str]) -> bool:
    def pattern(line: str) -> str:
        return r"(.*\n)*" if line == "…\n" else ".*".join(map(re.escape, line.split("…")))

    lines = outline("\n".join(shown)).splitlines(keepends=True)
    return bool(re.fullmatch("".join(map(pattern, lines)), outline(output)))


class Terminal:
    """A login on the laptop, by an account that is not root."""

    def __init__(self, laptop: Machine, token: str) -> None:
        self.token = token
        env = {**ENVIRONMENT, "HOME": HOME, "TERM": "dumb", "PS1": "<$?>$ ", "PS2": ""}
        # A test that was started in the background ignores Ctrl-C, and would hand that on.
        login = ["env", "--default-signal", f"--chdir={HOME}/creel", "bash", "--norc"]
        program, *args = laptop.enter(*login, uid=UID)
        self.pty = pexpect.spawn(
            program, args, env=env, encoding="utf-8", timeout=120, dimensions=(50, 500)
        )
        self.read()

    def type(self, command: str) -> str:
        for line in command.splitlines():
            self.pty.sendline(line)
            self.pty.expect_exact(f"{line}\r\n")
        return self.read()

    def read(self) -> str:
        """Reads until it is the reader's turn again."""
        turns = [r"<(\d+)>\$ ", r"\w+@\w+:~\$ ", "until Ctrl-C\r\n", "Token: "]
        turn = self.pty.expect(turns)
        output = self.pty.before
        if turn == 3:
            self.pty.waitnoecho()
            self.pty.sendline(self.token)
            return self.read()
        if turn == 0 and self.pty.match[1] != "0":
            raise AssertionError(f"it exited with {self.pty.match[1]}: {output}")
        self.prompt = {0: "$ ", 1: self.pty.after}.get(turn, "")
        output += self.pty.after if turn == 2 else ""
        return re.sub(r"\x1b\[[0-9;?]*[a-zA-Z]|\r", "", output)

    def interrupt(self) -> None:
        self.pty.sendintr()
        self.pty.expect(r"<\d+>\$ ")
        self.prompt = "$ "


class Tutorial(unittest.TestCase):
    def setUp(self) -> None:
        if os.geteuid() != 0:
            self.fail("only root can make namespaces; `make test-tutorial` asks for it with sudo")
        self.blocks = read_blocks((ROOT / "docs/tutorial.md").read_text())
        folder = tempfile.TemporaryDirectory(prefix="creel-test-")
        self.addCleanup(folder.cleanup)
        self.machines: list[Machine] = []
        for name in ADDRESSES:
            self.machines.append(Machine(Path(folder.name), name, ADDRESSES))
            self.addCleanup(self.machines[-1].destroy)
        self.rm, self.laptop, *self.nodes = self.machines
        for machine in [self.laptop, *self.nodes]:
            self.rm.connect(machine)
        self.start_cluster()

        self.home = self.laptop.root / HOME.lstrip("/")
        shutil.copytree(ROOT / "examples/digits", self.home / "creel/examples/digits")
        self.laptop.run("chown", "-R", f"{UID}:{UID}", HOME)
        token = self.ask("admin", "token", "create", "--user=alice")["token"]
        self.terminal = Terminal(self.laptop, token)
        self.addCleanup(self.terminal.pty.close, force=True)

    def start_cluster(self) -> None:
        """With the flags of docs/cluster/setup.md, and no others."""
        self.rm.start("rm", "--data-dir=/var/lib/creel", "--listen=0.0.0.0:8088")
        data = self.rm.root / "var/lib/creel"
        self.rm.run("creel", "login", f"{RM}:8088", stdin=(data / "admin.token").read_text())
        self.addCleanup(self.destroy_nodes)
        for node in self.nodes:
            shutil.copy(data / "node.token", node.root / "root")
            own = ["--token-file=/root/node.token", "--data-dir=/var/lib/creel-node"]
            node.start("node", f"--rm={RM}:8088", *own, "--listen=0.0.0.0:8042")

    def destroy_nodes(self) -> None:
        for node in self.nodes:
            node.destroy()
        # A real machine's cgroups would go with it. These have their application's ID in them.
        apps = [it["id"].removeprefix("application") for it in self.ask("apps")["items"]]
        for parent, groups, _ in os.walk("/sys/fs/cgroup"):
            for group in groups:
                if group.startswith("creel-") and any(f"{app}_" in group for app in apps):
                    Path(parent, group).rmdir()

    def ask(self, *args: str) -> Any:
        """As the admin, so that the laptop runs nothing that the page does not show."""
        return json.loads(self.rm.run("creel", *args, "--json"))

    def follow(self, heading: str) -> str:
        """Types the page's next block, and checks that each command prints what the page shows."""
        outputs = []
        for step in self.blocks.pop(0):
            self.assertEqual(step.heading, heading)
            self.assertEqual(outline(self.terminal.prompt), outline(step.prompt), step.command)
            outputs.append(self.terminal.type(step.command))
            said = f"$ {step.command}\n{outputs[-1]}"
            self.assertTrue(is_as_shown(outputs[-1], step.shown), f"the page differs from:\n{said}")
        return "".join(outputs)

    def variable(self, name: str) -> str:
        return self.terminal.type(f"echo ${name}").strip()

    def tasks(self, app: str) -> list[Any]:
        return [it for it in self.ask("status", app)["containers"] if it["task"]]

    def succeeded(self, app: str) -> set[int]:
        ends = [(it["task"]["number"], it["reason"], it["exit_code"]) for it in self.tasks(app)]
        return {number for number, *end in ends if end == ["exited", 0]}

    def accuracy(self, output: str) -> float:
        right, total = re.search(r"reads (\d+) of (\d+) unseen", output).groups()
        return int(right) / int(total)

    def files_in(self, folder: str) -> dict[Path, bytes]:
        top = self.home / "digits" / folder
        return {it.relative_to(top): it.read_bytes() for it in top.rglob("*") if it.is_file()}

    def test_a_sweep_goes_from_a_folder_to_its_best_model(self) -> None:
        self.check_the_machines_are_apart()
        self.follow("Log in")
        self.follow("Prepare the project")
        self.follow("Set a secret")
        self.run_the_first_sweep()
        self.run_the_second_sweep()
        self.finish_a_sweep()
        self.look_around()
        self.follow("Clean up")
        self.assertEqual(self.blocks, [], "the page has commands that were not typed")
        self.check_the_secret_is_in_no_file()
        self.check_the_results_outlive_the_nodes()

    def check_the_machines_are_apart(self) -> None:
        for kind in ["net", "mnt", "pid"]:
            pids = ["self", *(machine.pid for machine in self.machines)]
            self.assertEqual(len({os.readlink(f"/proc/{pid}/ns/{kind}") for pid in pids}), 5)
        self.assertTrue(self.laptop.reaches(self.rm, 8088))
        for node, other in [self.nodes, self.nodes[::-1]]:
            self.assertTrue(self.rm.reaches(node, 8042))
            self.assertFalse(self.laptop.reaches(node, 8042))
            self.assertFalse(other.reaches(node, 8042))
            isolation = self.ask("nodes", node.name)["isolation"]
            self.assertEqual((isolation["accounts"], isolation["sandbox"]), ("per_user", True))

        # Each leaves a mark wherever it can write, and then finds only its own.
        for machine in self.machines:
            for system in ["/usr", "/etc"]:
                self.assertNotEqual(machine.attempt("test", "-w", system).returncode, 0)
            folders = ["", "/dev/shm", "/home", "/root", "/run", "/tmp", "/var/lib", "/var/tmp"]
            machine.run("touch", *(f"{folder}/mark-of-{machine.name}" for folder in folders))
        system = "-path /proc -o -path /sys -o -path /usr"
        for machine in self.machines:
            find = f"find / ( {system} ) -prune -o -name mark-of-* -printf %f\\n"
            self.assertEqual(set(machine.run(*find.split()).split()), {f"mark-of-{machine.name}"})

    def run_the_first_sweep(self) -> None:
        before = self.laptop.bytes_sent()
        self.follow("Run a sweep")
        self.data_bytes = (self.home / "digits/train.npz").stat().st_size
        self.assertGreater(self.laptop.bytes_sent() - before, self.data_bytes)
        self.follow("Wait for it")
        first = self.variable("first")
        self.assertEqual(self.succeeded(first), set(range(6)))
        self.assertEqual({it["node"] for it in self.tasks(first)}, {"node1", "node2"})

        self.assertTrue(0.85 < self.accuracy(self.follow("Fetch the best model")) < 0.96)
        files = self.files_in("results/first")
        reports = [json.loads(files[Path(f"task/{task}/out/report.json")]) for task in range(6)]
        settings = [(c, gamma) for c in [1, 10] for gamma in [0.01, 0.05, 0.2]]
        self.assertEqual([(it["c"], it["gamma"]) for it in reports], settings)
        best = max(range(6), key=lambda task: reports[task]["accuracy"])
        chosen = (self.home / "digits/best.pickle").read_bytes()
        self.assertTrue(chosen == files[Path(f"task/{best}/out/model.pickle")])

    def run_the_second_sweep(self) -> None:
        before = self.laptop.bytes_sent()
        output = self.follow("Change it, and run it again")
        # With TLS, the wait, and the acknowledgements of all that it fetched.
        sent = self.laptop.bytes_sent() - before
        self.assertLess(sent, self.data_bytes / 10)
        self.assertRegex(output, r"; sent \d(\.\d)?KiB")
        self.assertGreater(self.accuracy(output), 0.98)

    def finish_a_sweep(self) -> None:
        self.follow("Finish a sweep that was cut short")
        third = self.variable("third")
        wait_until("a task is done", lambda: self.succeeded(third))
        self.follow("Finish a sweep that was cut short")
        rerun = {it["task"]["number"] for it in self.tasks(self.variable("rest"))}
        self.assertEqual(rerun, set(range(5)) - self.succeeded(third))
        files = self.files_in("results/third")
        reports = [json.loads(files[Path(f"task/{task}/out/report.json")]) for task in range(5)]
        self.assertEqual([it["c"] for it in reports], [2, 3, 4, 5, 6])

    def look_around(self) -> None:
        self.follow("Look around on a node")
        self.follow("Look around on a node")
        server = self.variable("server")
        wait_until("it runs", lambda: any(it["state"] == "running" for it in self.tasks(server)))
        (node,) = [it for it in self.nodes if it.name == self.tasks(server)[0]["node"]]
        wait_until("it listens", lambda: node.run("ss", "-Hlt", "sport = 8000"))
        url = re.search(r"http://\S+", self.follow("Look around on a node"))[0]
        fetch = "import sys, urllib.request as web; print(web.urlopen(sys.argv[1]).read().decode())"
        served = self.laptop.run("python3", "-c", fetch, f"{url}/train.py")
        self.assertEqual(served, (self.home / "digits/train.py").read_text() + "\n")
        self.terminal.interrupt()

    def check_the_secret_is_in_no_file(self) -> None:
        key = self.variable("MODEL_KEY")
        self.assertEqual(len(key), 64)
        for machine in [self.rm, *self.nodes]:
            found = machine.attempt("grep", "-rlF", "--devices=skip", key, "/var/lib", "/log")
            self.assertEqual((found.returncode, found.stdout), (1, ""), machine.name)

    def check_the_results_outlive_the_nodes(self) -> None:
        self.destroy_nodes()
        self.assertFalse(any(node.root.exists() for node in self.nodes))
        for sweep, kernel in [("first", "sigmoid"), ("second", "rbf")]:
            self.terminal.type(f"creel get ${sweep} again/{sweep}")
            again = self.files_in(f"again/{sweep}")
            self.assertEqual(len(again), 12)
            self.assertTrue(again == self.files_in(f"results/{sweep}"))
            logs = self.terminal.type(f"creel logs ${sweep}")
            self.assertEqual(len(re.findall(rf"{kernel}, c=.*: accuracy 0\.\d+", logs)), 6)
