"""Debian's PyTorch, on CPUs, with a script that knows nothing of Creel."""

from __future__ import annotations

import unittest

from cluster import Cluster

SCRIPT = """
import torch
import torch.distributed as dist

dist.init_process_group("gloo")
total = torch.tensor([dist.get_rank() + 1])
dist.all_reduce(total)
print(dist.get_rank(), "of", dist.get_world_size(), "has", total.item())
"""


class Torch(unittest.TestCase):
    def test_the_members_of_a_gang_form_a_process_group(self) -> None:
        cluster = Cluster("", "--nodes=2")
        self.addCleanup(cluster.close)
        flags = ["--gang", "-n", "3", "--memory", "1GiB", "--timeout", "2m"]
        output = cluster.creel("run", *flags, "--", "/usr/bin/python3", "-c", SCRIPT)
        self.assertEqual(sorted(output.splitlines()), [f"{rank} of 3 has 6" for rank in range(3)])
