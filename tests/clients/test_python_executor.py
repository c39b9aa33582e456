"""`creel.Executor`, on nodes whose Python has nothing installed."""

from __future__ import annotations

import concurrent.futures
import os
import pickle
import random
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Any
from unittest import mock

import numpy
from cluster import wait_until
from test_python import MIB, PACKAGE, Case, OnDev, Separate, bytes_sent, run

import creel

BARE_PYTHON = [os.path.realpath(sys.executable), "-S"]


def waiting_call(folder: Path) -> Any:
    """It notes each attempt's node, and returns the attempt's number once there is a file `go`."""

    def call() -> str:
        (folder / f"on-{os.environ['CREEL_NODE_NAME']}").touch()
        while not (folder / "go").exists():
            time.sleep(0.02)
        return os.environ["CREEL_TASK_ATTEMPT"]

    return call


class Calls(OnDev):
    def executor(self, *args: Any, python: Any = BARE_PYTHON, **options: Any) -> creel.Executor:
        executor = creel.Executor(*args, client=self.client, python=python, **options)
        self.addCleanup(executor.kill)
        return executor

    def test_it_maps_and_submits_with_a_folder_and_no_more_at_once_than_it_may(self) -> None:
        self.write({"project/own.py": "ANSWER = 42"})
        with self.executor(2, dir=self.path / "project", env={"A": 1}) as pool:
            self.assertIsInstance(pool, concurrent.futures.Executor)
            self.assertEqual(list(pool.map(pow, range(5), [2] * 9, timeout=60)), [0, 1, 4, 9, 16])
            where = pool.map(lambda _: os.environ["CREEL_CONTAINER_ID"], range(5), chunksize=3)
            self.assertEqual(len(set(where)), 2)
            own = pool.submit(lambda fn: (__import__("own").ANSWER, os.environ[fn]), fn="A")
        self.assertEqual(own.result(0), (42, "1"))
        self.assertRaisesRegex(RuntimeError, "after shutdown", pool.submit, int)
        self.assertEqual(self.client.job(pool.id).wait(60).succeeded, 8)
        all = self.cluster.get(f"/v1/apps/{pool.id}/containers")["items"]
        at_once = [
            sum(it["granted_at"] <= one["granted_at"] < it["completed_at"] for it in all)
            for one in all
        ]
        self.assertEqual(max(at_once), 2)

    def test_a_script_may_use_its_own_functions_and_classes_and_exit_without_waiting(self) -> None:
        script = f"""
import creel, dataclasses
@dataclasses.dataclass
class Point:
    x: int
def double(point):
    return Point(point.x * 2)
pool = creel.Executor(python={BARE_PYTHON})
pool.submit(double, Point(2)).add_done_callback(lambda done: print(done.result() == Point(4)))
"""
        env = {**self.environment(), "PYTHONPATH": str(PACKAGE)}
        self.assertEqual(run(sys.executable, "-Bc", script, env=env), "True\n")

    def test_each_kind_of_failure_reaches_its_future(self) -> None:
        class Picky(Exception):
            def __init__(self, one: int, two: int) -> None:
                super().__init__(one + two)

        def raise_picky() -> None:
            raise Picky(1, 2)

        def crash() -> None:
            print("last words", file=sys.stderr)
            os.kill(os.getpid(), signal.SIGKILL)

        pool = self.executor()
        cases = [
            (lambda: {}["key"], KeyError, r"(?s)key.*in <lambda>"),
            (lambda: sys.exit(4), SystemExit, "4"),
            (raise_picky, pickle.UnpicklingError, "(?s)call's exception.*Picky: 3"),
            (lambda: threading.Lock(), pickle.PicklingError, "call's result.*lock"),
            (wait_until, ModuleNotFoundError, "cluster"),
            (crash, creel.CallFailed, "(?s)exit code 137.*last words"),
            (lambda: os._exit(0), creel.CallFailed, "no result: exit code 0"),
        ]
        for future, (_, kind, text) in [(pool.submit(case[0]), case) for case in cases]:
            error = future.exception(60)
            self.assertIsInstance(error, kind)
            self.assertRegex(f"{error} {error.__cause__}", text)
        self.assertRaisesRegex(TypeError, "cannot pickle", pool.submit, id, threading.Lock())
        self.assertEqual(pool.submit(abs, -1).result(60), 1)

    def test_a_wrong_python_or_a_bad_argument_is_named(self) -> None:
        with mock.patch("creel._pickling.PYTHON_VERSION", "3.1"):
            error = self.executor().submit(int).exception(60)
        self.assertRegex(str(error), rf"is Python 3\.{sys.version_info.minor}, .* by Python 3\.1;")
        error = self.executor(python="no-such-python").submit(int).exception(60)
        self.assertRegex(str(error), "launch_failed.*no-such-python")
        self.assertRaisesRegex(creel.Refused, "memory", self.executor, memory="lots")
        self.assertRaisesRegex(creel.Refused, "image", self.executor, image="Not An Image")

    def test_large_values_go_through_the_store_and_an_array_goes_once(self) -> None:
        pool, content = self.executor(python=sys.executable), random.randbytes(9 * MIB)
        self.assertTrue(pool.submit(lambda it: it[::-1], content).result(60) == content[::-1])
        array, calls = numpy.random.rand(MIB), self.spy()
        futures = [
            pool.submit(lambda name, it: numpy.add(it, 1, out=it)[:9], name, array)
            for name in ("a", "longer")
        ]
        futures.append(pool.submit(lambda it: it.sum(), array[::2]))
        results = [future.result(60).tolist() for future in futures]
        self.assertEqual(results, [(array[:9] + 1).tolist()] * 2 + [array[::2].sum()])
        self.assertLess(bytes_sent(calls), 13 * MIB)

    def test_a_waiting_call_can_be_cancelled_and_a_running_one_cannot(self) -> None:
        pool, ran = self.executor(1), self.path / "ran"
        first, second, third = map(pool.submit, [waiting_call(self.path), ran.touch, ran.touch])
        wait_until("the first runs", first.running)
        self.assertEqual((first.cancel(), second.cancel()), (False, True))
        self.assertEqual(concurrent.futures.wait([second], 60).done, {second})
        pool.shutdown(wait=False, cancel_futures=True)
        self.write({"go": ""})
        pool.shutdown()
        self.assertEqual((first.result(0), third.cancelled(), ran.exists()), ("1", True, False))

    def test_killing_its_application_breaks_it(self) -> None:
        pool = self.executor(1)
        futures = [pool.submit(time.sleep, 300) for _ in range(2)]
        wait_until("the first runs", futures[0].running)
        self.client.job(pool.id).kill()
        for future in futures:
            self.assertRaisesRegex(concurrent.futures.BrokenExecutor, "killed", future.result, 60)
        self.assertRaises(concurrent.futures.BrokenExecutor, pool.submit, int)

    def test_ctrl_c_stops_its_calls(self) -> None:
        script = f"""
import creel, signal, time
signal.signal(signal.SIGINT, signal.default_int_handler)
with creel.Executor(python={BARE_PYTHON}) as pool:
    future = pool.submit(time.sleep, 300)
    print(pool.id, flush=True)
    future.result()
"""
        env = {**self.environment(), "PYTHONPATH": str(PACKAGE)}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        process = self.enter(subprocess.Popen([sys.executable, "-Bc", script], env=env, **pipes))
        self.addCleanup(process.kill)
        job = self.client.job(process.stdout.readline().strip())
        wait_until("the call runs", lambda: job.status().running)
        process.send_signal(signal.SIGINT)
        self.assertIn("KeyboardInterrupt", process.communicate(timeout=60)[1])
        self.assertEqual(job.wait(60, check=False).state, "failed")


class Disruptions(Case):
    def begin(self, config: str = "") -> None:
        """Starts one call that may run again and one that may not, on the node `a`."""
        self.cluster = self.start(Separate(config))
        client, self.futures = creel.Client(self.cluster.url, self.cluster.token), []
        for rerun in (True, False):
            (folder := self.cluster.path / str(rerun)).mkdir()
            pool = creel.Executor(client=client, python=BARE_PYTHON, rerun=rerun)
            self.addCleanup(pool.kill)
            self.futures.append(pool.submit(waiting_call(folder)))
            wait_until("it runs", (folder / "on-a").exists)

    def assert_only_the_first_runs_again(self, reason: str) -> None:
        self.assertRaisesRegex(creel.CallFailed, reason, self.futures[1].result, 60)
        wait_until("it runs again", (self.cluster.path / "True/on-b").exists)
        (self.cluster.path / "True/go").touch()
        self.assertEqual(self.futures[0].result(60), "2")

    def test_a_call_outlasts_a_restart_and_runs_again_when_its_node_is_drained(self) -> None:
        self.begin()
        self.cluster.kill_rm()
        self.cluster.start_rm()
        self.cluster.add_node("b")
        self.cluster.call("POST", "/v1/nodes/a/drain", {"deadline": "0s"})
        self.assert_only_the_first_runs_again("drained")

    def test_a_call_runs_again_when_its_node_is_lost(self) -> None:
        self.begin('[timeouts]\nnode = "4s"')
        node = self.cluster.processes[1]
        self.cluster.add_node("b")
        node.send_signal(signal.SIGSTOP)
        self.addCleanup(node.send_signal, signal.SIGCONT)
        self.assert_only_the_first_runs_again("node_lost")
