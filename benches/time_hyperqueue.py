"""Prints last the seconds that HyperQueue takes for TASKS of /bin/true on SLOTS, in DIR."""

import sys
import time
from pathlib import Path
from typing import Any

from hyperqueue import Job  # type: ignore[import-not-found]
from hyperqueue.cluster import LocalCluster, WorkerConfig  # type: ignore[import-not-found]


class Polled(Exception):
    """Leaves HyperQueue's wait, which would sleep for a second, with the number finished."""


def finished(client: Any, job_id: int) -> int:
    def look(jobs: dict[int, dict[str, int]]) -> None:
        if jobs[job_id]["failed"]:
            sys.exit("a task failed")
        raise Polled(jobs[job_id]["finished"])

    try:
        failed = client.connection.wait_for_jobs([job_id], look)
    except Polled as polled:
        return int(polled.args[0])
    return 0 if failed else sys.maxsize


def seconds_for(client: Any, tasks: int, directory: Path) -> float:
    job = Job(default_workdir=directory)
    for _ in range(tasks):
        job.program(["/bin/true"], stdout=None, stderr=None)
    start = time.perf_counter()
    job_id = client.submit(job).id
    while finished(client, job_id) < tasks:
        time.sleep(0.01)
    return time.perf_counter() - start


def main() -> None:
    tasks, slots, directory = int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3])
    with LocalCluster(str(directory), WorkerConfig(cores=slots)) as cluster:
        client = cluster.client()
        # The first task waits for the worker to join.
        seconds_for(client, 1, directory)
        print(seconds_for(client, tasks, directory))


if __name__ == "__main__":
    main()
