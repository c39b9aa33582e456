"""Sums squares on two workers of dask-yarn's."""

import sys

from dask_yarn import YarnCluster
from distributed import Client

if __name__ == "__main__":
    sizes = {"worker_memory": "5GiB", "scheduler_memory": "500MiB", "n_workers": 2}
    with YarnCluster(environment=sys.argv[1], **sizes) as cluster, Client(cluster) as client:
        client.wait_for_workers(2)
        print("total", client.submit(sum, client.map(lambda it: it * it, range(100))).result())
