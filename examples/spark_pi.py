"""Estimates pi on Spark, from the share of random points that fall in a circle."""

import random

from pyspark import SparkContext

POINTS = 1_000_000


def is_inside(_: int) -> bool:
    return random.random() ** 2 + random.random() ** 2 < 1


with SparkContext() as spark:
    inside = spark.range(POINTS, numSlices=8).filter(is_inside).count()
    print(f"pi is about {4 * inside / POINTS}")
