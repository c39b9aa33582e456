"""A Spark job that counts the words of files in HDFS, and writes what it saw there.

Its second stage waits until the folder `gate` in HDFS has gone, if there is one.
"""

import json
import sys
import time

from pyspark import SparkContext

SOURCE, RESULT, GATE = sys.argv[1:]


def words(line: str) -> list[tuple[str, int]]:
    import packed

    return [(packed.shout(word), 1) for word in line.split()]


with SparkContext() as spark:
    hadoop = spark._jvm.org.apache.hadoop.fs
    files = hadoop.FileSystem.get(spark._jsc.hadoopConfiguration())
    counts = spark.textFile(SOURCE, 1).flatMap(words).reduceByKey(lambda a, b: a + b, 2)
    counts.count()
    if files.exists(hadoop.Path(GATE)):
        print("midway", flush=True)
    while files.exists(hadoop.Path(GATE)):
        time.sleep(0.2)
    found = json.dumps(dict(counts.collect()))
    spark.parallelize([found], 1).saveAsTextFile(RESULT)
