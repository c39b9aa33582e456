"""A Spark job that sums squares, with a factor that it reads from an archive.

Its argument is a folder. The first task of its second stage makes `midway` there, and all of
that stage's tasks wait for `go`.
"""

import sys
import time
from pathlib import Path

from pyspark import SparkContext

GATES = Path(sys.argv[1])


def scaled_square(number: int) -> tuple[int, int]:
    return number % 4, number * number * int(Path("extras/factor.txt").read_text())


def when_told(pair: tuple[int, int]) -> int:
    (GATES / "midway").touch()
    while GATES.exists() and not (GATES / "go").exists():
        time.sleep(0.05)
    return pair[1]


with SparkContext() as spark:
    sums = spark.parallelize(range(1000), 4).map(scaled_square).reduceByKey(lambda a, b: a + b)
    print("total", sums.map(when_told).sum(), flush=True)
