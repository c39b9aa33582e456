"""A cluster, as one user sees it."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ._api import Api, route
from ._connections import Connections
from ._login import find_login
from ._params import Params, params_fields
from ._spec import Duration, File, StrPath, check_secrets, fields_of, listed, send_inputs
from ._submit import APP_FIELDS, check_group, check_request, gang_variables, submit_job
from .forward import Forward
from .job import Job, read_log


class Client:
    """A cluster and a token. Threads may share one.

    What is not given comes from CREEL_URL, CREEL_TOKEN and CREEL_CA_FILE, or else from a running
    `creel dev`, or else from `creel login`. `url` lists any standbys, after commas. Once the
    cluster has answered, a call waits out an outage of up to `patience` seconds.
    """

    def __init__(
        self,
        url: str | None = None,
        token: str | None = None,
        *,
        ca_file: StrPath | None = None,
        patience: float = 120,
    ) -> None:
        login = find_login(url, token, os.fspath(ca_file) if ca_file else None)
        self._api = Api(Connections(login), login.token, patience)

    def __repr__(self) -> str:
        return f"Client({','.join(self._api.connections.urls)!r})"

    def submit(
        self,
        command: str | Sequence[StrPath | float],
        *,
        name: str | None = None,
        dir: StrPath | None = None,
        files: File | Iterable[File] = (),
        outputs: str | Iterable[str] | None = None,
        params: Params | None = None,
        count: int | None = None,
        max_running: int | None = None,
        retries: int | None = None,
        cpu: float | None = None,
        memory: str | int | None = None,
        gpu: float | None = None,
        image: str | None = None,
        env: Mapping[str, StrPath | float] | None = None,
        secrets: str | Iterable[str] | None = None,
        timeout: Duration | None = None,
        gang: bool = False,
        after: Job | str | Iterable[Job | str] = (),
        queue: str | None = None,
        **fields: Any,
    ) -> Job:
        """Sends what a job needs from this machine, and starts it. It outlives this process.

        `command` is a list of words, or a string for `sh -c`. `fields` are any others of a job
        file or of its group, such as `constraint`, `partition`, `disk` or `priority`.
        """
        earlier = [after] if isinstance(after, Job) else listed(after)
        app = {key: fields.pop(key) for key in APP_FIELDS & set(fields)}
        job = fields_of(**app, queue=queue, after=[getattr(it, "id", it) for it in earlier])
        if gang:
            fields = {"gang": "all", "ports": 1, **fields}
            env = {**gang_variables(bool(gpu)), **(env or {})}
        fields.update(command=command, image=image, env=env, secrets=secrets, outputs=outputs)
        fields.update(count=count, max_running=max_running, retries=retries, timeout=timeout)
        group = fields_of(name="task", cpu=cpu, memory=memory, gpu=gpu, **fields)
        sweep, names, tasks = ({}, [], count or 1) if params is None else params_fields(params)
        group.update(sweep)
        check_group(group, names)
        check_request(self._api, group, tasks, queue)
        user = job.get("on_behalf_of")
        check_secrets(self._api, group.get("secrets", ()), user)

        tree, group["files"] = send_inputs(self._api, dir, files, user)
        if tree:
            group["dir"] = {"stored": tree}
        # Not the arguments, which may hold secrets, while a name is shown to viewers.
        program = re.split("[:@]", (image or group["command"][0]).rsplit("/", 1)[-1])[0]
        job.update(name=name or program or "run", groups=[group])
        return Job(self._api, submit_job(self._api, job))

    def job(self, id: str) -> Job:
        """One that was submitted earlier, from Python or not."""
        return Job(self._api, self._api.get(route("apps", id))["id"])

    def set_secret(self, name: str, value: str) -> None:
        """Keeps a value for the tasks that list `name` in their `secrets`."""
        if not isinstance(value, str):
            raise TypeError(f"a secret is a string, not {type(value).__name__}")
        self._api.call("PUT", route("secrets", name), {"value": value})

    def secrets(self) -> list[str]:
        """Their names. Nothing reads a value back."""
        return [secret["name"] for secret in self._api.get(route("secrets"))["items"]]

    def remove_secret(self, name: str) -> None:
        self._api.call("DELETE", route("secrets", name))

    def logs(self, container: str, stream: str = "stdout", tail: int | None = None) -> str:
        """What a container has written so far, or the last `tail` bytes of that."""
        return read_log(self._api, container, stream, tail)

    def forward(
        self, container: str, port: int, local_port: int = 0, *, wait: float = 60
    ) -> Forward:
        """Leads a port of 127.0.0.1 to a container's, which has `wait` seconds to take a call."""
        return Forward(self._api, container, port, local_port, wait)

    def call(self, method: str, path: str, body: Any = None) -> Any:
        """Any call of the REST API, as in `call("GET", "/v1/nodes")`. An outage repeats it."""
        if not re.fullmatch(r"/[!-~]*", path):
            raise ValueError("a path begins with /, as in /v1/nodes, and is percent-encoded")
        return self._api.call(method, path, body)
