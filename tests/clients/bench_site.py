"""Measures a node's fetch from HDFS, and its shuffle, each in turns with Hadoop's own."""

from __future__ import annotations

import base64
import hmac
import os
import socket
import struct
import time
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from statistics import median

from cluster import wait_until
from hadoop_site import HDFS_JARS, JAVA8, SOURCES, Site, jars

ROUNDS = 5
MAPS = [f"attempt_1_0001_m_{at:06}_0" for at in range(16)]
MAP_BYTES = 64 << 20
SECRET = b"the job's secret"
# A reducer's default.
FETCHERS = 5


def seconds(work: Callable[..., object], *args: object) -> float:
    began = time.perf_counter()
    work(*args)
    return time.perf_counter() - began


def compare(what: str, creels: Callable[[int], float], hadoops: Callable[[int], float]) -> None:
    """Each takes the round's number, and returns its seconds. The first round only warms up."""
    pairs = [(creels(at), hadoops(at)) for at in range(ROUNDS + 1)][1:]
    ours, theirs = map(median, zip(*pairs))
    print(
        f"{what}: Creel {ours:.2f} s, Hadoop {theirs:.2f} s, ratio {ours / theirs:.2f}", flush=True
    )


def fetching(site: Site) -> None:
    alice = site.user("alice")
    (alice.home / "large").write_bytes(os.urandom(1 << 20) * 1024)
    alice.hdfs("-moveFromLocal", "large", "/large0")

    def creels(at: int) -> float:
        # Under a new name, the node cannot have it already.
        alice.hdfs("-mv", f"/large{at}", f"/large{at + 1}")
        os.sync()
        check = f"test $(stat -Lc%s large{at + 1}) = {1 << 30}"
        return seconds(alice.creel, "run", f"--file=hdfs:///large{at + 1}", "--", "sh", "-c", check)

    def hadoops(at: int) -> float:
        os.sync()
        shell = ["java", "-cp", f"{site.conf}:{HDFS_JARS}", "org.apache.hadoop.fs.FsShell"]
        took = seconds(alice.run, *shell, "-get", f"/large{at + 1}", "copy")
        (alice.home / "copy").unlink()
        return took

    compare("1 GiB from HDFS", creels, hadoops)


def fetch(port: int, job: str, map_id: str, reducer: int, part_bytes: int) -> None:
    target = f"/mapOutput?job={job}&reduce={reducer}&map={map_id}"
    signature = base64.b64encode(hmac.digest(SECRET, f"{port}{target}".encode(), "sha1")).decode()
    head = f"GET {target} HTTP/1.1\r\nname: mapreduce\r\nversion: 1.0.0\r\nUrlHash: {signature}"
    with socket.create_connection(("a.test", port)) as connection:
        connection.sendall(f"{head}\r\n\r\n".encode())
        buffer, total = bytearray(min(part_bytes, 1 << 20)), 0
        while count := connection.recv_into(buffer):
            total += count
    if total < part_bytes:
        raise AssertionError(f"port {port} sent {total} bytes: {buffer[:500]!r}")


def shuffling(site: Site) -> None:
    alice = site.user("alice")
    app = alice.creel("submit", "--", "sleep", "600").strip()
    folder, job = site.path / "a/apps" / app, app.replace("application", "job")
    wait_until("it runs", (folder / "shared").exists)
    token = folder / "services/mapreduce_shuffle"
    token.parent.mkdir(exist_ok=True)
    token.write_bytes(b"".join(bytes([len(it)]) + it for it in [job.encode(), SECRET, b"", b""]))
    hadoops = site.path / "local/usercache/alice/appcache"
    hadoops.mkdir(parents=True)
    (hadoops / app).symlink_to(folder / "shared")

    # The first reducer's part is the whole of a map's output, and each other's is a small piece.
    small = MAP_BYTES // 1024
    parts = [(0, MAP_BYTES)] + [(at * small, small) for at in range(256)]
    index = b"".join(struct.pack(">QQQ", start, size, size) for start, size in parts)
    for map_id in MAPS:
        output = folder / "shared/output" / map_id
        output.mkdir(parents=True)
        (output / "file.out").write_bytes(os.urandom(MAP_BYTES))
        (output / "file.out.index").write_bytes(index + struct.pack(">Q", zlib.crc32(index)))
    alice.run("chown", "-R", f"--reference={folder}/shared", folder / "shared/output")
    os.sync()
    site.compile(jars("27"), SOURCES / "HadoopsShuffle.java")
    java = [JAVA8 / "bin/java", "-cp", f"{site.classes}:{jars('27')}", "HadoopsShuffle"]
    site.serve("shuffle", [*java, site.path / "local", app, token])
    site.wait_for("shuffle", lambda: "serving" in site.log("shuffle"))

    def fetch_all(port: int, reducers: range) -> None:
        calls = [(port, job, it, at, parts[at][1]) for at in reducers for it in MAPS]
        with ThreadPoolExecutor(FETCHERS) as fetchers:
            list(fetchers.map(lambda call: fetch(*call), calls))

    for what, reducers in [("16 parts of 64 MiB", range(1)), ("4,096 of 64 KiB", range(1, 257))]:
        compare(
            f"Shuffling {what}",
            lambda _, it=reducers: seconds(fetch_all, 8041, it),
            lambda _, it=reducers: seconds(fetch_all, 13562, it),
        )


if __name__ == "__main__":
    site = Site()
    site.start_hdfs("a")
    site.start_cluster("a", False, "--aux-service=mapreduce_shuffle")
    fetching(site)
    shuffling(site)
