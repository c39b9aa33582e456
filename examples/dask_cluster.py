#!/usr/bin/env python3
"""Runs a Dask cluster on Creel, and scales it up and down.

The scheduler runs in a container too, so this machine needs to reach only the resource manager.
It needs the packages creel and distributed, and the nodes' Python needs the same distributed.
"""

from __future__ import annotations

import argparse
import contextlib
import threading
from collections.abc import Iterator

import distributed

import creel

PLACE = ["--host=@node.address@", "--no-dashboard", "--dashboard-address=@node.address@:0"]


class DaskCluster:
    def __init__(self, master: creel.Master, dask: distributed.Client) -> None:
        self.master, self.dask = master, dask

    def workers(self) -> list[str]:
        """Each is named after its container."""
        return [worker["name"] for worker in self.dask.scheduler_info(-1)["workers"].values()]

    def scale(self, count: int, timeout: float = 120) -> None:
        # Creel replaces any worker that ends, so nothing here counts them.
        self.master.ask("worker", keep=count)
        if spare := self.workers()[count:]:
            # Dask first moves their results to the workers that stay.
            for retired in self.dask.retire_workers(names=spare, close_workers=False).values():
                self.master.release(retired["name"])
        if count:
            self.dask.wait_for_workers(count, timeout)


def start_scheduler(master: creel.Master, python: str) -> creel.Started:
    command = [python, "-m", "distributed.cli.dask_scheduler", *PLACE, "--port=@container.ports.0@"]
    discovery = {"host": "@node.address@", "port": "@container.ports.0@"}
    master.ask("scheduler", ports=1, launch={"command": command, "discovery": discovery})
    event = next(it for it in master.events() if isinstance(it, (creel.Started, creel.Completed)))
    if isinstance(event, creel.Completed):
        raise RuntimeError(f"the scheduler did not start: {event.describe()}")
    return event


def watch(client: creel.Client, master: creel.Master) -> None:
    """Polling sends the master's asks, and is its heartbeat."""
    for event in master.events():
        if isinstance(event, creel.Completed) and event.request_id == "scheduler":
            master.finish(False, f"the scheduler ended: {event.describe()}")
            raise RuntimeError(f"the scheduler ended: {client.logs(event.id, 'stderr', 1000)}")


@contextlib.contextmanager
def dask_cluster(client: creel.Client, python: str = "python3") -> Iterator[DaskCluster]:
    with creel.Master("dask", client, type="dask") as master:
        scheduler = start_scheduler(master, python)
        host, port = scheduler.discovery["host"], int(scheduler.discovery["port"])
        command = [python, "-m", "distributed.cli.dask_worker", f"{host}:{port}", *PLACE]
        command += ["--name=@container.id@", "--nthreads=1", "--no-nanny", "--memory-limit=1GiB"]
        master.ask("worker", keep=0, cpu=1, memory="1GiB", launch={"command": command})
        threading.Thread(target=watch, args=(client, master), daemon=True).start()
        with (
            client.forward(scheduler.id, port) as forward,
            distributed.Client(forward.address, timeout=60, direct_to_workers=False) as dask,
        ):
            yield DaskCluster(master, dask)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default="python3", help="the nodes' Python that has Dask")
    with dask_cluster(creel.Client(), parser.parse_args().python) as cluster:
        cluster.scale(3)
        squares = cluster.dask.map(lambda number: number**2, range(100))
        distributed.wait(squares)
        print(f"{len(cluster.workers())} workers squared {len(squares)} numbers")
        cluster.scale(1)
        total = cluster.dask.submit(sum, squares).result()
        print(f"{len(cluster.workers())} worker added them up to {total}")


if __name__ == "__main__":
    main()
