"""How an executor's calls travel to their containers, and their outcomes back."""

from __future__ import annotations

import base64
import io
import pickle
import pkgutil
import sys
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from .errors import CreelError

PYTHON_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"
RUNNER, RESULT = ".creel/runner.zip", ".creel/result"
MAX_INLINE_BYTES = 32 << 10
MIN_BUFFER_BYTES, MAX_BUFFERS = 1 << 20, 256


def runner() -> bytes:
    """A program that Python runs as it is, so that a node needs nothing installed."""
    try:
        import cloudpickle
    except ImportError:
        raise CreelError("the executor needs cloudpickle; install it with pip") from None
    sources = {"__main__.py": pkgutil.get_data("creel", "_call.py") or b""}
    for path in sorted(Path(cloudpickle.__file__).parent.glob("*.py")):
        sources[f"cloudpickle/{path.name}"] = path.read_bytes()
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, source in sources.items():
            # With no date, so that the store has it already the next time.
            archive.writestr(zipfile.ZipInfo(name), source)
    return content.getvalue()


def call_files(call: Any, store: Callable[[IO[bytes] | memoryview], str]) -> list[dict[str, Any]]:
    """The items of a launch spec's `files`: the call, and then its buffers."""
    import cloudpickle

    buffers: list[memoryview] = []

    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        # A large array gets a file of its own, which is sent once for all the calls that take it.
        if buffer.raw().nbytes < MIN_BUFFER_BYTES or len(buffers) == MAX_BUFFERS:
            return True
        buffers.append(buffer.raw())
        return False

    with tempfile.SpooledTemporaryFile(MIN_BUFFER_BYTES) as file:
        cloudpickle.dump(call, file, protocol=5, buffer_callback=stays_inside)
        is_small = file.tell() <= MAX_INLINE_BYTES
        file.seek(0)
        if is_small:
            source = {"content_base64": base64.b64encode(file.read()).decode()}
        else:
            source = {"stored": store(file)}
    return [
        {"path": ".creel/call", **source},
        *({"path": f".creel/buffer-{at}", "stored": store(it)} for at, it in enumerate(buffers)),
    ]


def read_outcome(file: IO[bytes]) -> tuple[Any, str | None]:
    """A result and None, or else an exception and its traceback."""
    file.seek(0)
    trace = pickle.load(file)
    try:
        return pickle.load(file), trace
    except Exception as error:
        what = "result" if trace is None else "exception"
        failure = pickle.UnpicklingError(f"cannot unpickle the call's {what} here: {error!r}")
        if trace is None:
            raise failure from error
        return failure, trace
