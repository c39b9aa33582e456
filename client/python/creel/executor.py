"""A `concurrent.futures` executor that runs each call in a container."""

from __future__ import annotations

import atexit
import concurrent.futures
import contextlib
import itertools
import queue
import tempfile
import threading
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import BrokenExecutor, Future
from dataclasses import dataclass, field
from typing import IO, Any, TypeVar

from . import _pickling
from ._api import log, route
from ._send import send_content
from ._spec import (
    LAUNCH_FIELDS,
    Duration,
    File,
    StrPath,
    check_secrets,
    fields_of,
    listed,
    send_inputs,
    trees_of,
)
from .client import Client
from .errors import CreelError, Refused
from .events import Completed, Granted
from .job import end_of_stderr
from .master import Master

T = TypeVar("T")

REQUEST = "call"
COLLECTORS = 3
# The call was stopped or frozen, through no fault of its own, before it had an outcome.
TAKEN_AWAY = ("preempted", "drained", "node_lost", "killed")


class CallFailed(CreelError):
    """A call's container ended with no outcome, as when it ran out of memory."""


class RemoteTraceback(Exception):
    """The `__cause__` of an exception that a call raised: where, in its container."""


@dataclass(eq=False)
class Call:
    number: int
    files: list[dict[str, Any]]
    future: Future[Any] = field(default_factory=Future)
    attempts: int = 0


class Executor(concurrent.futures.Executor):
    """Runs each call in a container of its own, up to `max_workers` at once.

    Nodes need only `python`, of the same minor version as this one. A call that is preempted, or
    whose node is lost, runs again unless `rerun` is false. The other arguments are as for
    `Client.submit`, and `fields` are any others of a request or a launch spec.
    """

    def __init__(
        self,
        max_workers: int | None = None,
        *,
        client: Client | None = None,
        name: str = "executor",
        python: str | Sequence[str] = "python3",
        rerun: bool = True,
        dir: StrPath | None = None,
        files: File | Iterable[File] = (),
        cpu: float | None = None,
        memory: str | int | None = None,
        gpu: float | None = None,
        image: str | None = None,
        env: Mapping[str, StrPath | float] | None = None,
        secrets: str | Iterable[str] | None = None,
        timeout: Duration | None = None,
        queue: str | None = None,
        **fields: Any,
    ) -> None:
        if max_workers is not None and max_workers < 1:
            raise ValueError("max_workers must be at least 1")
        if taken := {"command", "outputs", "chdir", "count", "keep", "gang", "launch"} & set(
            fields
        ):
            raise TypeError(f"an executor takes no {taken.pop()}")
        fields.update(image=image, env=env, secrets=secrets, timeout=timeout)
        fields = fields_of(cpu=cpu, memory=memory, gpu=gpu, **fields)
        self._spec = {key: fields.pop(key) for key in LAUNCH_FIELDS & set(fields)}
        # Frozen before its node is given up, a call never runs beside its replacement.
        self._spec.setdefault("when_cut_off", "freeze" if rerun else "run")
        self._spec.update(outputs=[_pickling.RESULT], chdir="@container.work_dir@")
        self._command = [*listed(python), _pickling.RUNNER, _pickling.PYTHON_VERSION]
        self._max_workers, self._reruns = max_workers, rerun

        runner, client = _pickling.runner(), client or Client()
        check_secrets(client._api, self._spec.get("secrets", ()), None)
        tree, self._files = send_inputs(client._api, dir, files)
        stored = send_content(client._api, runner)
        self._files.append({"path": _pickling.RUNNER, "stored": stored, "unpack": False})
        self._spec["dir"] = tree
        trees = [*trees_of({"files": self._files}), *filter(None, [tree])]
        self._master = Master(name, client, type="executor", queue=queue, trees=trees)
        self.id = self._master.id
        with contextlib.ExitStack() as on_failure:
            on_failure.push(self._master)
            self._open_request(fields)
            on_failure.pop_all()
        self._start()

    def _open_request(self, fields: dict[str, Any]) -> None:
        # Each spec comes after its grant, too late for placement to read it.
        uses = {"image": "image", "mounts": "sandbox", "secrets": "secrets"}
        needs = ["content", *(uses[key] for key in uses if self._spec.get(key))]
        needs += ["freeze"] if self._spec["when_cut_off"] == "freeze" else []
        fields["needs_capabilities"] = [*fields.get("needs_capabilities", ()), *needs]
        self._master.ask(REQUEST, count=0, **fields)
        # This asks for nothing, and has a mistake in the spec refused here, not at each call.
        spec = {**self._spec, "command": self._command, "files": self._files}
        self._master.ask("check", count=0, resources=fields.get("resources"), launch=spec)
        self._master.poll(0)

    def _start(self) -> None:
        self._lock = threading.RLock()
        self._numbers = itertools.count()
        self._unfinished: set[Call] = set()
        self._waiting: OrderedDict[Call, None] = OrderedDict()
        self._running: dict[str, Call] = {}
        self._ended: queue.SimpleQueue[tuple[Call, Completed] | None] = queue.SimpleQueue()
        self._outcomes: Counter[str] = Counter()
        self._granted = 0
        self._is_shut_down = False
        self._broken: str | None = None
        self._threads = [
            threading.Thread(target=target, name="creel-executor", daemon=True)
            for target in (self._run, *[self._collect] * COLLECTORS)
        ]
        for thread in self._threads:
            thread.start()
        atexit.register(self.shutdown)

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        """The function and its arguments are pickled, and sent if large, before this returns."""
        self._check_open()
        if not callable(fn):
            raise TypeError(f"{type(fn).__name__} is not callable")
        files = _pickling.call_files((fn, args, kwargs), self._store)
        with self._lock:
            self._check_open()
            call = Call(next(self._numbers), files)
            self._unfinished.add(call)
            self._waiting[call] = None
            call.future.add_done_callback(lambda _: self._on_done(call))
        self._master.wake()
        return call.future

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        **options: Any,
    ) -> Iterator[T]:
        """Each container takes `chunksize` items, which suits calls that are short."""
        if chunksize < 1:
            raise ValueError("chunksize must be at least 1")
        rows = zip(*iterables)
        chunks = iter(lambda: list(itertools.islice(rows, chunksize)), [])
        results = super().map(
            lambda chunk: [fn(*row) for row in chunk], chunks, timeout=timeout, **options
        )
        return (result for chunk in results for result in chunk)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        with self._lock:
            self._is_shut_down = True
            waiting = list(self._waiting) if cancel_futures else []
        for call in waiting:
            call.future.cancel()
        self._master.wake()
        if wait and not self._broken and threading.current_thread() not in self._threads:
            try:
                for thread in self._threads:
                    thread.join()
            except KeyboardInterrupt:
                self.kill()
                raise

    def kill(self) -> None:
        """Stops the calls that are running, too. Their futures raise `BrokenExecutor`."""
        self._break(CreelError("it was killed"))

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not None and issubclass(kind, KeyboardInterrupt):
            self.kill()
        else:
            self.shutdown()

    def _check_open(self) -> None:
        if self._broken:
            raise BrokenExecutor(self._broken)
        if self._is_shut_down:
            raise RuntimeError("cannot schedule new futures after shutdown")

    def _store(self, content: IO[bytes] | memoryview) -> str:
        return self._master._hold(send_content(self._master._api, content))

    def _on_done(self, call: Call) -> None:
        with self._lock:
            self._unfinished.discard(call)
            if not call.future.cancelled():
                self._outcomes["succeeded" if call.future.exception() is None else "failed"] += 1
            elif call in self._waiting:
                del self._waiting[call]
                # This is what lets `wait` and `as_completed` see it.
                call.future.set_running_or_notify_cancel()
            call.files = []
        self._master.wake()

    def _run(self) -> None:
        """The master's loop."""
        try:
            told = None
            while not self._broken:
                with self._lock:
                    if self._is_shut_down and not self._unfinished:
                        break
                    told = self._tell(told)
                for event in self._master.poll():
                    with self._lock:
                        if isinstance(event, Granted):
                            self._on_grant(event)
                        elif isinstance(event, Completed):
                            self._on_end(event)
            if not self._broken:
                self._tell(told)
                self._master.finish()
        except Exception as error:
            self._break(error)
        finally:
            for _ in range(COLLECTORS):
                self._ended.put(None)
            atexit.unregister(self.shutdown)

    def _tell(self, told: object) -> object:
        """Tells the resource manager what is wanted and what is done, unless that is as `told`."""
        waiting, running = len(self._waiting), len(self._running)
        room = waiting if self._max_workers is None else self._max_workers - running
        count, done = self._granted + min(waiting, room), sum(self._outcomes.values())
        tasks = {"total": done + len(self._unfinished), "waiting": waiting, "running": running}
        tasks.update(self._outcomes)
        if told != (count, tasks):
            self._master.ask(REQUEST, count=count)
            self._master.set_progress(done / max(tasks["total"], 1), **tasks)
        return count, tasks

    def _on_grant(self, grant: Granted) -> None:
        self._granted = max(self._granted, grant.index + 1)
        while self._waiting and len(self._running) != self._max_workers and not self._broken:
            call, _ = self._waiting.popitem(last=False)
            if call.attempts or call.future.set_running_or_notify_cancel():
                call.attempts += 1
                self._running[grant.id] = call
                task = {"CREEL_TASK": call.number, "CREEL_TASK_ATTEMPT": call.attempts}
                spec = {**self._spec, "env": {**self._spec.get("env", {}), **task}}
                command, files = [*self._command, len(call.files) - 1], self._files + call.files
                return self._master.launch(grant.id, command, files=files, **spec)
        self._master.release(grant.id)

    def _on_end(self, end: Completed) -> None:
        if call := self._running.pop(end.id, None):
            is_frozen = self._spec["when_cut_off"] == "freeze"
            may_still_run = end.reason == "node_lost" and end.exit_code is None and not is_frozen
            is_safe = self._reruns and end.reason in TAKEN_AWAY and not may_still_run
            if end.reason == "expired" or is_safe:
                log.info("creel: call %d runs again, after %s", call.number, end.describe())
                self._waiting[call] = None
                self._waiting.move_to_end(call, last=False)
            else:
                self._ended.put((call, end))

    def _collect(self) -> None:
        """Apart from the master's loop, whose heartbeat must not wait for a large result."""
        while ended := self._ended.get():
            self._settle(*ended)
            del ended  # It would keep the result in memory.

    def _settle(self, call: Call, end: Completed) -> None:
        try:
            outcome, trace = self._fetch(end)
            if trace is not None:
                raise outcome from RemoteTraceback(f"in {end.id} on {end.node}\n{trace.rstrip()}")
        except BaseException as error:
            _resolve(call.future.set_exception, error.with_traceback(None))
        else:
            _resolve(call.future.set_result, outcome)

    def _fetch(self, end: Completed) -> tuple[Any, str | None]:
        api = self._master._api
        if end.has_succeeded:
            path = route("containers", end.id, "outputs", "file", path=_pickling.RESULT)
            with tempfile.SpooledTemporaryFile(1 << 20) as file:
                try:
                    api.download(path, file)
                    return _pickling.read_outcome(file)
                except Refused as refusal:
                    if refusal.code != "not_found":
                        raise
        where, stderr = f"{end.id} on {end.node}", end_of_stderr(api, end.id)
        raise CallFailed(f"the call in {where} ended with no result: {end.describe()}{stderr}")

    def _break(self, cause: Exception) -> None:
        with self._lock:
            if self._broken or self._master._has_finished:
                return
            self._broken = f"the executor {self.id} has ended: {cause}"
            calls = list(self._unfinished)
        self._master.__exit__(type(cause), cause, None)
        for call in calls:
            _resolve(call.future.set_exception, BrokenExecutor(self._broken))


def _resolve(set_outcome: Callable[[Any], None], outcome: Any) -> None:
    # It may have been cancelled, or the executor killed.
    with contextlib.suppress(concurrent.futures.InvalidStateError):
        set_outcome(outcome)
