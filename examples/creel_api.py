"""Calls Creel's REST API with only the standard library: tokens, retries, errors and warnings."""

from __future__ import annotations

import functools
import http.client
import json
import os
import ssl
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


@functools.cache
def opener() -> urllib.request.OpenerDirector:
    # The token is for the cluster, not for whatever http_proxy names.
    handlers: list[urllib.request.BaseHandler] = [urllib.request.ProxyHandler({})]
    if ca_file := os.environ.get("CREEL_CA_FILE"):
        trust = ssl.create_default_context(cafile=ca_file)
        handlers.append(urllib.request.HTTPSHandler(context=trust))
    return urllib.request.build_opener(*handlers)


@dataclass
class Api:
    urls: list[str]  # the resource manager, and any standbys
    token: str = field(repr=False)
    patience: float = 60  # seconds to wait for a resource manager that is down

    def fetch(self, path: str, body: Any = None, key: str = "") -> bytes:
        """GETs, or POSTs a body, retrying through a restart: every call here is safe to repeat."""
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": "application/json"}
        if key:
            headers["Idempotency-Key"] = key
        data = None if body is None else json.dumps(body).encode()
        deadline, tries = None, 0
        while True:
            url, tries = self.urls[0], tries + 1
            request = urllib.request.Request(url + path, data, headers)
            try:
                with opener().open(request, timeout=30) as reply:
                    return bytes(reply.read())
            except urllib.error.HTTPError as error:
                failure = Failure(f"{url} answered {error.code} {error.reason}")
                if error.headers.get_content_type() == "application/problem+json":
                    problem = json.load(error)
                    failure = Failure(f"{problem['code']}: {problem['detail']}", problem["code"])
                is_standby = failure.code == "not_leader"
                if (error.code < 500 and not is_standby) or failure.code == "node_unreachable":
                    raise failure from None
            except (OSError, http.client.HTTPException) as error:
                failure = Failure(f"cannot reach {url}: {getattr(error, 'reason', error)}")
            self.urls = [*self.urls[1:], url]
            if tries < len(self.urls):
                continue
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
