"""Calls Creel's REST API with only the standard library: tokens, retries, errors and warnings."""

from __future__ import annotations

import http.client
import json
import sys
import time
import urllib.error
import urllib.request
from dataclasses import dataclass, field
from typing import Any


class Failure(Exception):
    """An error to show the user, with the API's `code` if it has one."""

    def __init__(self, message: str, code: str = "") -> None:
        super().__init__(message)
        self.code = code


def note(message: str) -> None:
    print(message, file=sys.stderr)


@dataclass
class Api:
    url: str
    token: str = field(repr=False)
    patience: float = 60  # seconds to wait for a resource manager that is down

    def fetch(self, path: str, body: Any = None, key: str = "") -> bytes:
        """GETs, or POSTs a body, retrying through a restart: every call here is safe to repeat."""
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": "application/json"}
        if key:
            headers["Idempotency-Key"] = key
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, headers)
        # The token is for the cluster, not for whatever http_proxy names.
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        deadline = None
        while True:
            try:
                with opener.open(request, timeout=30) as reply:
                    return bytes(reply.read())
            except urllib.error.HTTPError as error:
                failure = Failure(f"{self.url} answered {error.code} {error.reason}")
                if error.headers.get_content_type() == "application/problem+json":
                    problem = json.load(error)
                    failure = Failure(f"{problem['code']}: {problem['detail']}", problem["code"])
                if error.code < 500 or failure.code == "node_unreachable":
                    raise failure from None
            except (OSError, http.client.HTTPException) as error:
                failure = Failure(f"cannot reach {self.url}: {getattr(error, 'reason', error)}")
            if deadline is None and self.patience:
                deadline = time.monotonic() + self.patience
                note(f"{failure}; trying again for {self.patience}s")
            if deadline is None or time.monotonic() > deadline:
                raise failure
            time.sleep(0.5)

    def call(self, path: str, body: Any = None, key: str = "") -> Any:
        reply = json.loads(self.fetch(path, body, key))
        for warning in reply.get("warnings", []):
            note(f"warning: {warning['detail']}")
        return reply
