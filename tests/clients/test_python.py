"""The Python package: installing it, finding a cluster, and running jobs on real daemons."""

from __future__ import annotations

import http.server
import json
import logging
import os
import random
import re
import shutil
import signal
import socket
import ssl
import subprocess
import sys
import tempfile
import threading
import time
import tracemalloc
import unittest
from pathlib import Path
from typing import Any
from unittest import mock

from cluster import CREEL, ROOT, Cluster

PACKAGE = ROOT / "client/python"
sys.path.insert(0, str(PACKAGE))

import creel  # noqa: E402
from creel import _api, _tls  # noqa: E402

logging.getLogger("creel").addHandler(logging.NullHandler())
MIB = 1 << 20


class Separate(Cluster):
    """A resource manager that can be killed and restored, and a node in another process."""

    def __init__(self, config: str = "") -> None:
        super().__init__(config)
        self.add_node("a", "--resources=cpu:8;memory:8GiB")

    def boot(self, *flags: str) -> str:
        self.flags = flags
        return self.start("rm", "--listen=127.0.0.1:0", *flags)

    def add_node(self, name: str, *flags: str) -> str:
        # A sandbox hides some of the places where this Python may be.
        own = [] if sys.base_prefix == "/usr" else [f"--mount={sys.base_prefix}:{sys.base_prefix}"]
        return super().add_node(name, *own, *flags)

    def kill_rm(self) -> None:
        self.processes[0].kill()
        self.processes.pop(0).communicate()

    def start_rm(self) -> None:
        self.start("rm", f"--listen={self.url.removeprefix('http://')}", *self.flags)
        self.processes.insert(0, self.processes.pop())


class Case(unittest.TestCase):
    """It has a folder, and sees none of this account's clusters, logins or Git settings."""

    def setUp(self) -> None:
        self.path = Path(self.enter(tempfile.TemporaryDirectory(prefix="creel-test-")))
        self.enter(mock.patch.dict(os.environ))
        for name in ("CREEL_URL", "CREEL_TOKEN", "CREEL_CA_FILE"):
            os.environ.pop(name, None)
        for name in ("HOME", "XDG_STATE_HOME", "XDG_CONFIG_HOME", "XDG_CACHE_HOME"):
            os.environ[name] = str(self.path / "home")

    def enter(self, context: Any) -> Any:
        entered = context.__enter__()
        self.addCleanup(context.__exit__, None, None, None)
        return entered

    def start(self, cluster: Any) -> Any:
        self.addCleanup(cluster.close)
        return cluster

    def write(self, files: dict[str, str | bytes]) -> None:
        for name, content in files.items():
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            (self.path / name).write_bytes(
                content.encode() if isinstance(content, str) else content
            )

    def dead_url(self) -> str:
        """Its port is ours, and refuses every connection."""
        holder = self.enter(socket.socket())
        holder.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{holder.getsockname()[1]}"

    def spy(self, before: Any = lambda path: None) -> list[tuple[str, int]]:
        """Records each call's path and the size of its body."""
        calls, request = [], _api._request

        def record(connection: Any, method: str, path: str, body: Any, headers: Any) -> Any:
            calls.append((path.split("?")[0], len(body or "")))
            before(calls[-1][0])
            return request(connection, method, path, body, headers)

        self.enter(mock.patch.object(_api, "_request", record))
        return calls


class OnDev(Case):
    """The tests of one class share a `creel dev`."""

    @classmethod
    def setUpClass(cls) -> None:
        cls.cluster = Cluster("", "--nodes=2")
        cls.addClassCleanup(cls.cluster.close)
        cls.client = creel.Client(cls.cluster.url, cls.cluster.token)

    def environment(self) -> dict[str, str]:
        return {**os.environ, "CREEL_URL": self.cluster.url, "CREEL_TOKEN": self.cluster.token}


def bytes_sent(calls: list[tuple[str, int]]) -> int:
    return sum(size for path, size in calls if path == "/v1/storage/packs")


def run(*command: Any, **options: Any) -> str:
    done = subprocess.run(command, capture_output=True, text=True, timeout=90, **options)
    if done.returncode:
        raise AssertionError(f"{command} gave {done.returncode}: {done.stderr}")
    return done.stdout


class Installing(OnDev):
    def test_pip_installs_it_from_a_checkout_and_from_a_git_url(self) -> None:
        repository = self.path / "repository"
        shutil.copytree(PACKAGE, repository / "client/python")
        git = ["git", "-C", repository, "-c", "user.name=a", "-c", "user.email=a@example.org"]
        for step in (["init"], ["add", "."], ["commit", "-m", "All"]):
            run(*git, *step)
        script = "import creel; print(creel.__file__, creel.Client().submit(['true']).wait().state)"
        sources = [PACKAGE, f"git+{repository.as_uri()}#subdirectory=client/python"]
        for number, source in enumerate(sources):
            target = self.path / str(number)
            offline = ["--no-index", "--no-build-isolation", "--no-deps"]
            run(sys.executable, "-m", "pip", "install", *offline, "--target", target, source)
            self.assertTrue((target / "creel/py.typed").exists())
            # With no site-packages, so with only the standard library.
            env = {**self.environment(), "PYTHONPATH": str(target)}
            said = run(sys.executable, "-S", "-c", script, env=env)
            self.assertEqual(said, f"{target}/creel/__init__.py finished\n")

    def test_the_manuals_examples_run(self) -> None:
        train = (
            "import os, sys; os.mkdir('out'); print(*sys.argv[2::2], file=open('out/score', 'w'))"
        )
        self.write({"project/train.py": train})
        blocks = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/jobs/python.md").read_text())
        env = {**self.environment(), "PYTHONPATH": str(PACKAGE)}
        sweep, *others = (
            run(sys.executable, "-Bc", it, env=env, cwd=self.path / "project") for it in blocks
        )
        self.assertIn("{'lr': '0.01', 'seed': '2'} 0.01 2\n", sweep)
        self.assertEqual(others, ["328350\n(3, 1)\n", "[0, 0, 0]\n"])

    def test_the_word_count_runs_from_the_checkout_with_nothing_installed(self) -> None:
        self.write({"in/a": "one two two", "in/b @node.name@": "two", "bad": b"\xff"})
        example = [sys.executable, "-BS", ROOT / "examples/wordcount.py", "--json"]
        report = json.loads(run(*example, self.path / "in", env=self.environment()))
        self.assertEqual((report["top"], len(report["splits"])), ([["two", 3], ["one", 1]], 2))
        app = self.cluster.get(f"/v1/apps/{report['app']}")
        self.assertEqual((app["state"], app["progress"]), ("finished", 1))
        with self.assertRaisesRegex(AssertionError, "try 3 of 3.*cannot read"):
            run(*example, self.path / "bad", env=self.environment())


class Connecting(OnDev):
    def serve(self, status: int, problem: Any = None, tls: Any = None, **headers: str) -> Any:
        """A stand-in for a server. Returns its address, and the tokens that it is sent."""
        tokens = []

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_GET(self) -> None:
                tokens.extend(self.headers.get_all("Authorization", []))
                self.send_response(status)
                for name, value in headers.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(json.dumps(problem).encode())

            def log_message(self, *_: Any) -> None:
                pass

        server = self.enter(http.server.HTTPServer(("127.0.0.1", 0), Handler))
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        self.addCleanup(server.shutdown)
        return f"127.0.0.1:{server.server_port}", tokens

    def user_of(self, *args: Any, **options: Any) -> str:
        return creel.Client(*args, **options).call("GET", "/v1/whoami")["user"]

    def test_it_finds_a_login_then_a_dev_cluster_then_the_environment(self) -> None:
        with self.assertRaisesRegex(creel.CreelError, "no cluster: run `creel login"):
            creel.Client()
        run(CREEL, "login", self.cluster.url, input=self.cluster.token_of("ann"))
        self.assertEqual(self.user_of(), "ann")
        with self.assertRaisesRegex(creel.CreelError, "no token"):
            creel.Client(self.dead_url())
        # One that a crash has left is not locked.
        stale = json.dumps({"url": self.dead_url(), "token_file": "/none"})
        self.write({"home/creel/dev/cluster-old.json": stale})
        self.assertEqual(self.user_of(), "ann")
        (self.path / "home/creel/login.json").chmod(0o644)
        with self.assertRaisesRegex(creel.CreelError, "chmod 600"):
            creel.Client()
        os.environ["XDG_STATE_HOME"] = str(self.cluster.path)
        self.assertEqual(self.user_of(), "admin")
        os.environ.update(CREEL_URL=self.cluster.url, CREEL_TOKEN=self.cluster.token_of("bo"))
        self.assertEqual(self.user_of(), "bo")

    def test_a_token_goes_to_no_proxy_and_no_stranger_and_into_no_message(self) -> None:
        url, token = self.cluster.url, self.cluster.token
        stranger, tokens = self.serve(200)
        os.environ.update(http_proxy=f"http://{stranger}", no_proxy="")
        self.assertEqual(self.user_of(url, token), "admin")
        shown = [repr(self.client), repr(vars(self.client))]
        by_name = stranger.replace("127.0.0.1", "localhost")
        for bad in [(by_name, token), (token, url), (token, token), (url, f"{token}\nx")]:
            with self.assertRaises((creel.Unreachable, ValueError)) as caught:
                self.user_of(*bad)
            shown.append(repr(caught.exception))
        self.assertEqual(tokens, [])
        self.assertNotIn(token[-20:].lower(), str(shown).lower())

    def test_a_dead_url_is_passed_over_and_alone_fails_at_once(self) -> None:
        dead, token = self.dead_url(), self.cluster.token
        client = creel.Client(f"{dead},{self.cluster.url}", token)
        self.assertTrue(client.submit(["true"]).wait(60).has_succeeded)
        with self.assertRaisesRegex(creel.Unreachable, f"no reply from http://{dead}.*refused"):
            self.user_of(dead, token, patience=3600)

    def test_a_standby_leads_it_to_the_leader(self) -> None:
        problem = {"code": "not_leader", "detail": "it stands by"}
        standby, _ = self.serve(307, problem, Location=f"{self.cluster.url}/v1/whoami")
        self.assertEqual(self.user_of(standby, self.cluster.token), "admin")

    def test_a_call_leaves_a_frozen_leader_for_another(self) -> None:
        first = self.start(Cluster("", "--nodes=1"))
        client = creel.Client(f"{first.url},{self.cluster.url}", first.token)
        client.secrets()
        first.processes[0].send_signal(signal.SIGSTOP)
        self.addCleanup(first.processes[0].send_signal, signal.SIGCONT)
        began = time.monotonic()
        # The other is of another cluster, so its refusal shows that the call went there.
        with self.assertRaises(creel.Refused) as caught:
            client.secrets()
        self.assertEqual(caught.exception.code, "unauthenticated")
        self.assertLess(time.monotonic() - began, 30)

    def test_a_token_names_the_only_authority_that_it_goes_to(self) -> None:
        cluster = self.start(Cluster("", "--nodes=1", "--tls=required"))
        address, token = cluster.url.removeprefix("https://"), cluster.token
        client = creel.Client(f"http://{address}", token)
        job = client.submit("echo 1 > one", outputs="one")
        job.wait(60)
        self.assertEqual([path.read_text() for path in job.get(self.path)], ["1\n"])
        self.assertEqual(
            self.user_of(address, token, ca_file=cluster.path / "dev/authority.pem"), "admin"
        )
        with self.assertRaisesRegex(creel.Unreachable, "not from the authority that the token"):
            self.user_of(address, token[:-1])
        with self.assertRaisesRegex(creel.Unreachable, "does not speak TLS"):
            self.user_of(self.cluster.url, token)
        with self.assertRaisesRegex(creel.Unreachable, "CREEL_CA_FILE"):
            self.user_of(cluster.url, token.split("~")[0])

        # Anyone can show the authority's certificate, after one that it has not signed.
        key, chain = self.path / "key.pem", self.path / "chain.pem"
        new = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=other"]
        run(*new, "-keyout", key, "-out", chain)
        chain.write_text(chain.read_text() + (cluster.path / "dev/authority.pem").read_text())
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(chain, key)
        other, tokens = self.serve(200, tls=context)
        self.assertEqual(len(_tls.presented_chain(("127.0.0.1", int(other.split(":")[1])), 10)), 2)
        with self.assertRaisesRegex(creel.Unreachable, "CERTIFICATE_VERIFY_FAILED"):
            self.user_of(other, token)
        self.assertEqual(tokens, [])


class Jobs(OnDev):
    def test_a_sweep_goes_from_a_folder_to_its_results(self) -> None:
        script = (
            '#!/bin/sh\nmkdir out; echo "$1 $KEY" > out/model; ln -s model out/best; echo ran $1'
        )
        self.write({"project/train": script})
        (self.path / "project/train").chmod(0o755)
        self.client.set_secret("KEY", "hush")
        job = self.client.submit(
            ["./train", "@param.lr@/@param.seed@"],
            dir=self.path / "project",
            params={"seed": range(-1, 4, 2), "lr": [0.1, 1e-5], "model": "a,b"},
            outputs="out/**",
            secrets=["KEY"],
            max_running=2,
            cpu=0.5,
            memory="64MiB",
            timeout=60,
        )
        self.assertEqual(job.wait(60).succeeded, 6)
        self.assertEqual(len(job.get(self.path / "got")), 12)
        for task, seed in zip(job.tasks(), ["-1", "1", "3"] * 2):
            lr = "0.1" if task.number < 3 else "1e-05"
            self.assertEqual(task.params, {"lr": lr, "seed": seed, "model": "a,b"})
            best = self.path / "got" / task.folder / "out/best"
            self.assertEqual((best.is_symlink(), best.read_text()), (True, f"{lr}/{seed} hush\n"))
        self.assertEqual(self.client.job(job.id).logs(4), "ran 1e-05/1\n")
        some = job.get(self.path, tasks=[2], only="**/mod*")
        self.assertEqual(some, [self.path / "task/2/out/model"])
        self.assertIn("KEY", self.client.secrets())
        self.client.remove_secret("KEY")
        self.assertNotIn("KEY", self.client.secrets())

    def test_a_fetch_replaces_another_runs_files_and_leaves_the_users_own(self) -> None:
        def job_of(script: str) -> creel.Job:
            job = self.client.submit(["sh", "-c", f"mkdir out; cd out; {script}"], outputs="out")
            job.wait(60)
            return job

        got = self.path / "got"
        first = job_of("mkdir model; touch model/part crash edited; ln -s crash link")
        run(CREEL, "get", first.id, got, env=self.environment())
        self.write({"got/task/0/out/edited": "mine", "got/task/0/out/notes": "mine"})
        job_of("touch model second").get(got)
        self.assertEqual(
            set(os.listdir(got / "task/0/out")), {"edited", "model", "notes", "second"}
        )
        job_of("touch third").get(got)
        self.assertEqual(set(os.listdir(got / "task/0/out")), {"edited", "notes", "third"})

    def test_a_folder_becomes_the_tree_that_the_command_makes_of_it(self) -> None:
        rules = (
            "*.log\n!keep.log\n/top\nbuild/\ndata/**\n!data/a\n\\#x\nn[^a]\nspace \n# k\na/**/z\r\n"
        )
        names = [
            "a.log",
            "keep.log",
            "top",
            "s/top",
            "build/x",
            "s/build",
            "data/a",
            "data/b",
            "#x",
        ]
        names += ["na", "nb", "space", "# k", "a/z", "a/b/c/z", "s/s.log", "s/own", "é ü", "local"]
        names += ["weights/w", "weights/w.log", "above", "mine", "big/x"]
        names += [f"many/{number}" for number in range(1500)]
        self.write({f"repo/project/{name}": name for name in names})
        self.write(
            {
                "repo/.gitignore": "above\nproject/\n",
                "repo/.git/info/exclude": "local",
                "home/git/ignore": "mine",
                "repo/project/.gitignore": rules + "weights/",
                "repo/project/.creelignore": "!weights/\nbig",
                "repo/project/s/.gitignore": "!s.log\nown",
                "repo/project/inner/.git/HEAD": "",
                "repo/project/inner/i.log": "",
            }
        )
        project = self.path / "repo/project"
        (project / "empty").mkdir(0o750)
        (project / "link").symlink_to("../nowhere")
        os.mkfifo(project / "pipe")
        for _ in ("in a repository", "outside one"):
            job = self.client.submit("find . ! -type d ! -path './many/*'", dir=project)
            own = run(CREEL, "submit", "--dir", project, "--", "true", env=self.environment())
            groups = [
                self.cluster.get(f"/v1/apps/{it}/job")["groups"] for it in (job.id, own.strip())
            ]
            job.wait(60)
            found = {name[2:] for name in job.logs().splitlines()}
            self.assertEqual(groups[0][0]["dir"], groups[1][0]["dir"], found)
            self.assertLess({"keep.log", "weights/w", "link", "data/a", "s/s.log"}, found)
            self.assertFalse({"a.log", "weights/w.log", "big/x", "inner/.git/HEAD"} & found)
            shutil.rmtree(self.path / "repo/.git", ignore_errors=True)

    def test_small_files_archives_and_large_files_are_placed(self) -> None:
        self.write({"tool": "#!/bin/sh\necho tool", "d/in": "unpacked\n", "large": b"x" * 2 * MIB})
        (self.path / "tool").chmod(0o755)
        archive = shutil.make_archive(str(self.path / "pack"), "gztar", self.path / "d")
        files = [self.path / "tool", archive, self.path / "large", {"path": "n", "content": "7\n"}]
        job = self.client.submit("./tool; cat pack/in n; wc -c < large", files=files)
        job.wait(60)
        self.assertEqual(job.logs(), f"tool\nunpacked\n7\n{2 * MIB}\n")

    def test_a_failure_is_told_its_outputs_are_kept_and_only_it_runs_again(self) -> None:
        rows = [{"x": 'a "b", c'}, {"x": "bad"}, {"x": "é\nf"}]
        script = f'echo "$CREEL_PARAM_X" >> x; [ $CREEL_TASK != 1 -o -e {self.path}/fixed ] ||'
        script += " { echo no good >&2; exit 3; }"
        job = self.client.submit(script, params=rows, outputs="x", retries=1)
        later = self.client.submit(["true"], after=job)
        with self.assertRaisesRegex(creel.JobFailed, r"(?s)task\[1\].*stderr:\nno good"):
            job.wait(60)
        with self.assertRaisesRegex(creel.JobFailed, job.id):
            later.wait(60)
        ends = [(task.params, task.attempt, task.exit_code) for task in job.tasks()]
        self.assertEqual(ends, [(rows[0], 1, 0), (rows[1], 2, 3), (rows[2], 1, 0)])
        self.assertEqual(job.get(self.path)[1].read_text(), "bad\nbad\n")

        self.write({"fixed": ""})
        again = job.rerun(failed=True)
        again.wait(60)
        self.assertEqual([task.number for task in again.tasks()], [1])
        self.assertIsNone(again.rerun(failed=True))
        by_command = self.client.job(self.cluster.creel("rerun", job.id).strip())
        self.assertEqual(by_command.wait(60).succeeded, 3)

    def test_a_job_too_large_for_its_masters_spec_goes_through_the_store(self) -> None:
        rows = [{"x": str(number % 10) * 100_000} for number in range(22)]
        job = self.client.submit("echo ${#CREEL_PARAM_X}", params=rows)
        self.assertEqual((job.wait(60).succeeded, job.logs(21)), (22, "100000\n"))

    def test_it_warns_if_no_node_could_hold_a_task(self) -> None:
        with self.assertLogs("creel") as logs:
            self.client.submit(["true"], cpu=1000).kill()
        self.assertIn("no node is large enough for cpu 1000", logs.output[0])

    def test_a_gang_gets_the_variables_of_torch(self) -> None:
        job = self.client.submit("echo $RANK/$WORLD_SIZE ${MASTER_PORT:+port}", count=2, gang=True)
        job.wait(60)
        self.assertEqual({job.logs(0), job.logs(1)}, {"0/2 port\n", "1/2 port\n"})

    def test_a_running_job_is_followed_reached_and_killed(self) -> None:
        self.write({"site/page": (page := random.randbytes(MIB))})
        serve = ["-um", "http.server", "--bind=127.0.0.1", "@container.ports.0@"]
        job = self.client.submit(
            [sys.executable, *serve],
            dir=self.path / "site",
            ports=1,
            discovery={"port": "@container.ports.0@"},
        )
        output = job.follow()
        self.assertIn("Serving HTTP", next(output))
        with self.assertRaisesRegex(TimeoutError, "still running"):
            job.wait(0)
        [task] = job.tasks()
        port = int(task.discovery["port"])
        with self.assertRaisesRegex(creel.Refused, f"does not listen on {port + 1}"):
            self.client.forward(task.container, port + 1, wait=0)
        with self.client.forward(task.container, port) as forward:
            with socket.create_connection(("127.0.0.1", forward.port), 30) as connection:
                connection.sendall(b"GET /page HTTP/1.0\r\n\r\n")
                reply = b"".join(iter(lambda: connection.recv(MIB), b""))
            self.assertTrue(reply.endswith(b"\r\n\r\n" + page))
        job.kill()
        self.assertEqual(job.wait(60, check=False).state, "killed")
        self.assertNotIn("Serving", "".join(output))
        with self.assertRaisesRegex(creel.CreelError, "has ended: killed"):
            self.client.forward(task.container, port)

    def test_fetching_writes_through_no_link_and_takes_only_what_it_lacks(self) -> None:
        job = self.client.submit("mkdir d; echo new | tee a d/b; : > d/none", outputs=["a", "d"])
        job.wait(60)
        self.write({"outside/a": "old", "got/task/0/other": ""})
        folder = self.path / "got/task/0"
        (folder / "a").symlink_to(self.path / "outside/a")
        (folder / "d").symlink_to(self.path / "outside")
        self.assertEqual(
            [it.read_text() for it in job.get(self.path / "got")], ["new\n"] * 2 + [""]
        )
        outside = {path.name: path.read_text() for path in (self.path / "outside").iterdir()}
        self.assertEqual(outside, {"a": "old"})
        self.assertEqual(sorted(os.listdir(folder)), ["a", "d", "other"])
        calls = self.spy()
        job.get(self.path / "got")
        self.assertEqual([path for path, _ in calls].count("/v1/storage/read"), 1, "for the tree")
        with self.assertRaisesRegex(creel.CreelError, "has no such files"):
            job.get(self.path, only="*.pt")

    def test_bad_input_is_named_and_submits_nothing(self) -> None:
        self.write({"file": "", "odd/\udcff": ""})
        count = len(self.cluster.get("/v1/apps")["items"])
        for arguments, cause in [
            ({"command": []}, "must begin with a program"),
            ({"command": ["echo", None]}, "a word of the command"),
            ({"command": ["echo", "@param.rate@"], "params": {"lr": [1]}}, "@param.rate@ is not"),
            ({"params": {"lr": []}}, "has no values"),
            ({"params": {"a b": [1]}}, "a parameter's name"),
            ({"params": [{"a": 1}, {"b": 1}]}, r"params\[1\] has the names"),
            ({"params": {"a": [1]}, "count": 2}, "how many tasks"),
            ({"memory": "2 gigs"}, "resources.memory.*512MiB"),
            ({"constrant": "ssd"}, "did you mean `constraint`"),
            ({"retries": -1}, "retries must be"),
            ({"outputs": "/tmp/out"}, "not inside the working directory"),
            ({"secrets": ["ABSENT"]}, "there is no secret ABSENT"),
            ({"dir": self.path / "absent"}, "No such file.*absent"),
            ({"dir": self.path / "file"}, "is not a folder"),
            ({"dir": self.path / "odd"}, "is not UTF-8"),
            ({"files": [self.path]}, "is not a file"),
            ({"queue": "absent"}, "absent"),
            ({"after": "yesterday"}, "after"),
        ]:
            errors = (creel.CreelError, ValueError, TypeError, OSError)
            with self.subTest(cause), self.assertRaisesRegex(errors, cause):
                self.client.submit(**{"command": ["true"], **arguments})
        self.assertEqual(len(self.cluster.get("/v1/apps")["items"]), count)

    def test_a_mistake_that_only_the_master_finds_fails_the_job_with_its_cause(self) -> None:
        for arguments, cause in [
            ({"command": ["echo", "@task.indx@"]}, "did you mean `index`"),
            ({"command": ["true"], "image": "Not An Image"}, "image"),
        ]:
            with self.subTest(cause), self.assertRaisesRegex(creel.JobFailed, f"(?s){cause}"):
                (job := self.client.submit(**arguments)).wait(60)
            self.assertTrue(self.cluster.get(f"/v1/apps/{job.id}")["attempt"].endswith("01"))


class Transfers(Case):
    def test_they_go_on_through_a_killed_resource_manager_in_flat_memory(self) -> None:
        cluster = self.start(Separate())
        client, content = creel.Client(cluster.url, cluster.token), random.randbytes(64 * MIB)
        self.write({"project/data": content, "project/code": "1"})
        fetched = self.path / "task/0/data"

        def kill_at_third(path: str) -> None:
            is_transfer = path in ("/v1/storage/packs", "/v1/storage/read")
            if is_transfer and [it for it, _ in calls].count(path) == 3:
                self.assertFalse(fetched.exists())
                cluster.kill_rm()
                restarts.append(threading.Thread(target=cluster.start_rm))
                restarts[-1].start()
                self.addCleanup(restarts[-1].join)

        restarts, calls = [], self.spy(kill_at_third)
        tracemalloc.start()
        self.addCleanup(tracemalloc.stop)
        job = client.submit(["touch", "data"], dir=self.path / "project", outputs="data")
        job.wait(60)
        job.get(self.path)
        self.assertLess(tracemalloc.get_traced_memory()[1], 40 * MIB)
        self.assertEqual((len(restarts), fetched.read_bytes() == content), (2, True))
        self.assertLess(bytes_sent(calls), 82 * MIB)

        calls[:] = [("/v1/storage/packs", 0), ("/v1/storage/read", 0)] * 3
        self.write({"project/code": "2"})
        client.submit(["true"], dir=self.path / "project")
        self.assertLess(bytes_sent(calls), 8192)

        def interrupt_at_sixth(path: str) -> None:
            if [it for it, _ in reads].count("/v1/storage/read") == 6 and not interrupted:
                interrupted.append(path)
                raise KeyboardInterrupt

        fetched.unlink()
        interrupted, reads = [], self.spy(interrupt_at_sixth)
        self.assertRaises(KeyboardInterrupt, job.get, self.path)
        self.assertFalse(fetched.exists())
        reads.clear()
        job.get(self.path)
        self.assertEqual([it for it, _ in reads].count("/v1/storage/read"), 5, "the tree, and half")
        self.assertEqual(
            (os.listdir(fetched.parent), fetched.read_bytes() == content), (["data"], True)
        )
