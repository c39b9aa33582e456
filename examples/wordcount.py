#!/usr/bin/env python3
"""Counts words on a Creel cluster: an application master in Python.

The files are dealt into splits, and each split is "stored" on two nodes, as a block is in HDFS.
The storage is pretend: every node must be able to read the files, at the same paths.
"""

from __future__ import annotations

import argparse
import json
import signal
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

# So that it runs from a checkout, with nothing installed.
sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "client/python"))

import creel

MAX_TRIES = 3  # containers for one split

# What each container runs. Its answer is its stdout.
TASK = """
import collections, json, sys
counts = collections.Counter()
for path in map(json.loads, sys.argv[1:]):
    try:
        with open(path, encoding="utf-8") as lines:
            for line in lines:
                counts.update(line.split())
    except (OSError, UnicodeError) as error:
        sys.exit(f"cannot read {path}: {error}")
json.dump(counts, sys.stdout)
"""


class Failure(Exception):
    """An error to show the user."""


@dataclass
class Split:
    id: str
    files: list[Path]
    stored_on: list[str]
    tries: int = 1
    grant: creel.Granted | None = None
    counts: Counter[str] | None = None

    def ask(self, master: creel.Master, strict: bool) -> None:
        # Creel expands @scope.name@ in a command, so names travel as JSON with no literal @.
        names = [json.dumps(str(file)).replace("@", r"\u0040") for file in self.files]
        master.ask(
            self.id,
            cpu=1,
            memory="256MiB",
            nodes=self.stored_on,
            relax_locality=not strict,
            launch={"command": ["python3", "-c", TASK, *names]},
        )


def find_files(paths: list[Path]) -> list[Path]:
    """Within a directory, hidden files and Python's caches are left out."""
    files: set[Path] = set()
    for path in paths:
        if path.is_file():
            files.add(path.resolve())
        elif path.is_dir():
            for file in path.rglob("*"):
                parts = file.relative_to(path).parts
                if file.is_file() and not any(
                    part.startswith((".", "__pycache__")) for part in parts
                ):
                    files.add(file.resolve())
        else:
            raise Failure(f"{path} is not a file or a directory")
    if not files:
        raise Failure("there are no files to count")
    return sorted(files)


def plan(client: creel.Client, files: list[Path], count: int) -> list[Split]:
    running = client.call("GET", "/v1/nodes?state=running&limit=1000")["items"]
    nodes = [node["name"] for node in running]
    if not nodes:
        raise Failure("the cluster has no running nodes; start one with `creel node`")
    return [
        Split(f"split-{n}", files[n::count], sorted({nodes[(n + i) % len(nodes)] for i in (0, 1)}))
        for n in range(min(count, len(files)))
    ]


def read_counts(client: creel.Client, end: creel.Completed) -> Counter[str]:
    """The answer of a container that has ended, or a `Failure` that says why there is none."""
    if end.reason != "exited":
        raise Failure(end.describe())
    try:
        if end.exit_code != 0:
            raise Failure(f"{end.describe()}: {client.logs(end.id, 'stderr', tail=1000).strip()}")
        return Counter(json.loads(client.logs(end.id)))
    except creel.Refused as refusal:
        raise Failure(f"its log cannot be read: {refusal}") from None


def run(client: creel.Client, master: creel.Master, splits: list[Split], strict: bool) -> None:
    waiting = {split.id: split for split in splits}
    for split in splits:
        split.ask(master, strict)
    for event in master.events():
        if isinstance(event, creel.Granted):
            waiting[event.request_id].grant = event
        elif isinstance(event, creel.Completed):
            split = waiting[event.request_id]
            try:
                split.counts = read_counts(client, event)
            except Failure as failure:
                what = f"{split.id} failed on {event.node} (try {split.tries} of {MAX_TRIES})"
                if split.tries == MAX_TRIES:
                    raise Failure(f"{what}: {failure}") from None
                print(f"{what}: {failure}", file=sys.stderr)
                # `count` is the total over the request's life, so one more replaces the container.
                split.tries += 1
                master.ask(split.id, count=split.tries)
                continue
            del waiting[split.id]
            master.set_progress(1 - len(waiting) / len(splits))
            if not waiting:
                return


def count_words(args: argparse.Namespace) -> dict[str, Any]:
    files = find_files(args.paths)
    splits = plan(args.client, files, args.splits)
    with creel.Master("wordcount", args.client, type="example", patience=60) as master:
        run(args.client, master, splits, args.strict)

    total: Counter[str] = Counter()
    for split in splits:
        total.update(split.counts)
    return {
        "app": master.id,
        "files": len(files),
        "words": sum(total.values()),
        "top": sorted(total.items(), key=lambda item: (-item[1], item[0]))[: args.top],
        "splits": [
            {
                "id": split.id,
                "stored_on": split.stored_on,
                "node": split.grant.node,
                "locality": split.grant.locality,
                "container": split.grant.id,
                "tries": split.tries,
            }
            for split in splits
            if split.grant
        ],
    }


def show(report: dict[str, Any]) -> None:
    rows = [("SPLIT", "STORED ON", "RAN ON", "LOCALITY")]
    for split in report["splits"]:
        rows.append((split["id"], ", ".join(split["stored_on"]), split["node"], split["locality"]))
    widths = [max(map(len, column)) for column in zip(*rows)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip())
    got = Counter(split["locality"] for split in report["splits"])
    print(f"\nLocality: {got['node']} node-local, {got['rack']} rack-local, {got['any']} elsewhere")
    print(f"{report['app']} counted {report['words']} words in {report['files']} files")
    for word, count in report["top"]:
        print(f"{count:8}  {word}")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("paths", nargs="+", type=Path, metavar="PATH", help="UTF-8 files, or directories of them")
    add("--splits", type=int, default=8, metavar="N", help="at most one a file (default 8)")
    add("--strict", action="store_true", help="run a split only on a node that stores it")
    add("--top", type=int, default=10, metavar="K", help="commonest words to show (default 10)")
    add("--json", action="store_true", help="print the report as one JSON object")
    add("--url", help="default: $CREEL_URL, or else your `creel dev` or your login")
    args = parser.parse_args()
    try:
        # There is no flag for the token, since every account can read a command line.
        args.client = creel.Client(args.url, patience=60)
    except (creel.CreelError, ValueError) as error:
        parser.error(str(error))
    if args.splits < 1 or args.top < 0:
        parser.error("--splits must be at least 1, and --top at least 0")
    return args


def main() -> int:
    args = parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        report = count_words(args)
    except (Failure, creel.CreelError, OSError) as failure:
        print(f"error: {failure}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
    if args.json:
        print(json.dumps(report))
    else:
        show(report)
    return 0


if __name__ == "__main__":
    sys.exit(main())
