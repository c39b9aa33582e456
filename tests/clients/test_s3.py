"""The store of users' files in a bucket of MinIO, which MinIO's own client looks into."""

from __future__ import annotations

import hashlib
import io
import os
import secrets
import select
import socket
import subprocess
import tempfile
import unittest
from pathlib import Path

from bucket import PREFIX, Bucket, BucketCluster, Relay, Server
from cluster import CREEL, new_database, wait_until

MIB = 1 << 20
CHUNK = 4 * MIB
# The output differs from the input in every chunk, so the store cannot have it already.
TASK = "mkdir out; tr '\\0-\\377' '\\1-\\377\\0' <data >out/data; sha256sum <data"
NEXT_BYTE = bytes([*range(1, 256), 0])


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


class OnABucket(unittest.TestCase):
    @classmethod
    def setUpClass(cls) -> None:
        cls.server = Server()
        cls.addClassCleanup(cls.server.close)

    def setUp(self) -> None:
        self.bucket = Bucket(self.server)

    def start(self, variables: dict[str, str], *flags: str, config: str = "") -> BucketCluster:
        self.cluster = BucketCluster(variables, *flags, config=config)
        self.addCleanup(self.cluster.close)
        return self.cluster

    def start_with_node(self, config: str = "", port: int | None = None) -> BucketCluster:
        self.start(self.bucket.variables(port), self.bucket.flag, config=config).add_worker()
        return self.cluster

    def relay(self) -> Relay:
        relay = Relay(self.server)
        self.addCleanup(relay.close)
        return relay

    def project(self, size: int) -> tuple[list[str], bytes]:
        """Returns the command that submits a new folder, and the file in that."""
        folder, data = Path(tempfile.mkdtemp(dir=self.cluster.path)), os.urandom(size)
        (folder / "data").write_bytes(data)
        return ["submit", f"--dir={folder}", "--output=out/**", "--", "sh", "-c", TASK], data

    def run_project(self, size: int) -> tuple[str, bytes]:
        submit, data = self.project(size)
        app = self.cluster.run(*submit)[0]
        self.cluster.run("wait", app)
        return app, data

    def check_results(self, app: str, data: bytes) -> None:
        folder = Path(tempfile.mkdtemp(dir=self.cluster.path))
        self.cluster.run("get", app, str(folder))
        fetched = (folder / "task/0/out/data").read_bytes()
        self.assertEqual(digest(fetched), digest(data.translate(NEXT_BYTE)))
        self.assertIn(digest(data), self.cluster.run("logs", app)[0])

    def wait_for_log(self, text: str) -> None:
        wait_until("the bucket has the log", lambda: self.bucket.has(text.encode()))


class Storing(OnABucket):
    def test_a_folder_goes_in_and_results_come_out_through_the_bucket_alone(self) -> None:
        cluster = self.start_with_node()
        app, data = self.run_project(3 * CHUNK + 12345)
        self.wait_for_log(digest(data))
        cluster.remove_node()
        self.check_results(app, data)

        self.assertEqual(set(self.bucket.objects()) - set(self.bucket.packs()), {f"{PREFIX}/id"})
        self.assertAlmostEqual(sum(self.bucket.packs().values()), 2 * len(data), delta=MIB / 16)
        own = b"".join(it.read_bytes() for it in cluster.path.glob("dev/**/*") if it.is_file())
        self.assertIn(b"alice", own)
        for start in range(0, len(data), CHUNK):
            piece = data[start : start + 64]
            for sample in [piece, piece.translate(NEXT_BYTE)]:
                self.assertTrue(self.bucket.has(sample))
                self.assertFalse(sample in own)
        self.assertFalse(digest(data).encode() in own)
        self.assertFalse(self.server.key.encode() in own)
        self.assertFalse(self.server.key in cluster.log())

    def test_storage_remove_deletes_the_objects_of_that_application_only(self) -> None:
        cluster = self.start_with_node()
        kept, kept_data = self.run_project(MIB)
        self.wait_for_log(digest(kept_data))
        before = self.bucket.packs()
        app, data = self.run_project(CHUNK + MIB)
        self.wait_for_log(digest(data))

        self.assertGreater(cluster.ask("storage", "remove", app)["bytes"], 2 * len(data))
        self.assertEqual(self.bucket.packs(), before)
        self.assertIn("expires or is removed", cluster.run("get", app, code=1)[1])
        self.check_results(kept, kept_data)
        cluster.run("storage", "remove", kept)
        self.assertEqual((self.bucket.packs(), cluster.ask("storage")["bytes"]), ({}, 0))

    def test_retention_deletes_objects_once_their_application_has_ended(self) -> None:
        cluster = self.start_with_node('[retention]\nresults = "1s"')
        submit = self.project(MIB)[0]
        running = cluster.run(*submit[:-1], "exec sleep 600")[0]
        app = self.run_project(MIB)[0]

        wait_until("it has expired", lambda: sum(self.bucket.packs().values()) < 2 * MIB)
        self.assertGreater(sum(self.bucket.packs().values()), MIB)
        self.assertEqual(cluster.ask("storage")["apps"][0]["id"], running)
        cluster.run("kill", running)
        wait_until("the bucket is empty", lambda: not self.bucket.packs())
        self.assertIn("expires or is removed", cluster.run("get", app, code=1)[1])

    def test_an_object_that_a_crash_left_unrecorded_is_removed_at_the_next_start(self) -> None:
        relay = self.relay()
        cluster = self.start_with_node(port=relay.port)
        app, data = self.run_project(MIB)
        self.wait_for_log(digest(data))
        recorded = self.bucket.packs()

        relay.lose_replies_after(MIB // 2)
        upload = cluster.begin(*self.project(MIB)[0])
        wait_until("the object is written", lambda: relay.has_lost_a_reply)
        upload.kill()
        self.assertEqual(len(self.bucket.packs()), len(recorded) + 1)
        cluster.restart_rm(self.bucket.variables())
        wait_until("only that object is gone", lambda: self.bucket.packs() == recorded)
        cluster.remove_node()
        self.check_results(app, data)


class Outage(OnABucket):
    def test_with_the_server_down_outputs_fail_but_other_jobs_run_and_logs_follow(self) -> None:
        cluster = self.start_with_node()
        earlier, data = self.run_project(MIB)
        self.server.stop()

        app = cluster.run("submit", "--output=*.txt", "--", "sh", "-c", "echo 42 >answer.txt")[0]
        # It goes by stdin, so that nothing but the log can bring it to the bucket.
        word = secrets.token_hex()
        self.assertEqual(cluster.run("run", "--name=plain", "--", "cat", stdin=word)[0], word)
        self.assertIn("outputs_not_stored", cluster.run("wait", app, code=1)[1])
        status = cluster.ask("status", app)
        (task,) = [it for it in status["containers"] if it["task"]]
        self.assertEqual((task["state"], task["reason"]), ("completed", "outputs_not_stored"))
        self.assertIn(f"are still in {task['work_dir']} on its node", task["diagnostics"])
        self.assertIn("store of files failed", task["diagnostics"])
        self.assertEqual(Path(task["work_dir"], "answer.txt").read_text(), "42\n")
        self.assertEqual(status["live_containers"], 0)
        self.assertEqual(cluster.ask("nodes", "node")["allocated"]["cpu"], 0)

        self.server.start()
        self.wait_for_log(word)
        plain = cluster.ask("status", "plain")["id"]
        wait_until("it is recorded", lambda: plain in str(cluster.ask("storage")["apps"]))
        cluster.remove_node()
        self.assertEqual(cluster.run("logs", plain)[0], word)
        self.check_results(earlier, data)
        self.assertFalse(self.server.key in cluster.log())


class Mistakes(OnABucket):
    def check_refusal(self, variables: dict[str, str], flag: str, cause: str) -> None:
        cluster = self.start(variables, flag)
        replies = [cluster.run(*args, code=1)[1] for args in [self.project(100)[0], ["storage"]]]
        for reply in replies:
            self.assertIn("store of files failed, and its log has the cause", reply)
        self.assertRegex(cluster.log(), f"ERROR.*the store of users' files failed.*\n?.*{cause}")
        self.assertFalse(variables["AWS_SECRET_ACCESS_KEY"] in cluster.log() + "".join(replies))
        self.assertEqual((cluster.ask("apps")["items"], self.bucket.objects()), ([], {}))

    def test_a_wrong_secret_key(self) -> None:
        variables = {**self.bucket.variables(), "AWS_SECRET_ACCESS_KEY": secrets.token_hex(20)}
        self.check_refusal(variables, self.bucket.flag, "SignatureDoesNotMatch")

    def test_a_wrong_key_id(self) -> None:
        variables = {**self.bucket.variables(), "AWS_ACCESS_KEY_ID": "unknown"}
        self.check_refusal(variables, self.bucket.flag, "InvalidAccessKeyId")

    def test_a_bucket_that_is_not_there(self) -> None:
        self.check_refusal(self.bucket.variables(), "--store=s3://missing/creel", "NoSuchBucket")

    def refusal_to_start(self, *without: str) -> str:
        env = {k: v for k, v in self.bucket.variables().items() if k not in without}
        proxy = socket.create_server(("127.0.0.1", 0))
        with proxy, tempfile.TemporaryDirectory(prefix="creel-test-") as folder:
            # If it did look for keys elsewhere, that call would end here.
            url = f"http://127.0.0.1:{proxy.getsockname()[1]}"
            env.update(AWS_PROXY_URL=url, ALL_PROXY=url)
            rm = [CREEL, "rm", f"--data-dir={folder}", "--listen=127.0.0.1:0", self.bucket.flag]
            done = subprocess.run(rm, env=env, capture_output=True, text=True, timeout=30)
            self.assertEqual(select.select([proxy], [], [], 0)[0], [])
        self.assertEqual((done.returncode, done.stdout), (1, ""))
        self.assertNotIn(self.server.key, done.stderr)
        return done.stderr

    def test_it_does_not_start_without_keys(self) -> None:
        refusal = self.refusal_to_start("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")
        self.assertIn("set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY", refusal)

    def test_it_does_not_start_on_clear_text_unless_that_is_allowed(self) -> None:
        self.assertIn("set AWS_ALLOW_HTTP=true", self.refusal_to_start("AWS_ALLOW_HTTP"))


class Fetching(OnABucket):
    """Of `s3a:` files, on a cluster whose daemons have no keys."""

    def setUp(self) -> None:
        super().setUp()
        self.start({}).add_worker()
        self.data = os.urandom(CHUNK + 123)
        content = io.BytesIO(self.data)
        self.server.client.put_object(self.bucket.name, "in/a b", content, len(self.data))

    def fetch(self, key: str | None, name: str = "in/a%20b", code: int = 0) -> str:
        """Returns all that a job with this secret key printed."""
        flags = [f"--env=AWS_ENDPOINT_URL={self.bucket.variables()['AWS_ENDPOINT_URL']}"]
        if key:
            self.cluster.run("secret", "set", "AWS_SECRET_ACCESS_KEY", stdin=key)
            flags += [f"--env=AWS_ACCESS_KEY_ID={self.server.key_id}"]
            flags += ["--secret=AWS_SECRET_ACCESS_KEY"]
        flags += [f"--file=s3a://{self.bucket.name}/{name}"]
        printed = "".join(self.cluster.run("run", *flags, "--", "sha256sum", "a b", code=code))
        self.assertFalse(key and key in printed + self.cluster.log())
        return printed

    def test_a_job_fetches_with_its_own_keys_and_the_next_gets_nothing_without(self) -> None:
        self.assertIn(digest(self.data), self.fetch(self.server.key))
        self.assertIn("the bucket needs keys; give AWS_ACCESS_KEY_ID", self.fetch(None, code=1))

    def test_wrong_keys_and_a_missing_object_are_told_apart(self) -> None:
        self.assertIn("the server refused the keys", self.fetch(secrets.token_hex(20), code=1))
        self.assertIn("no such object", self.fetch(self.server.key, "missing", code=1))


class Failover(OnABucket):
    def start_pair(self, is_shared: bool = True) -> BucketCluster:
        self.way, database = self.relay(), new_database()
        cluster = self.start(self.bucket.variables(self.way.port), self.bucket.flag, database)
        shared = [self.bucket.flag, "--secrets-key=dev/secrets.key"] if is_shared else []
        cluster.add_standby(self.bucket.variables(), database, *shared)
        cluster.add_worker()
        return cluster

    def test_a_standby_serves_the_outputs_and_secrets_that_the_leader_kept(self) -> None:
        cluster, word = self.start_pair(), secrets.token_hex()
        cluster.run("secret", "set", "WORD", stdin=word)
        app, data = self.run_project(CHUNK + MIB)
        self.wait_for_log(digest(data))
        cluster.fail_over()

        show = ["sh", "-c", 'printf %s "$WORD" | sha256sum']
        self.assertIn(digest(word.encode()), cluster.run("run", "--secret=WORD", "--", *show)[0])
        cluster.remove_node()
        self.check_results(app, data)
        self.assertFalse(self.bucket.has(word.encode()) or word in cluster.log())

    def fail_over_in_mid_upload(self, after: int) -> None:
        """Eight chunks go in and eight come out. The leader dies once it has sent `after`."""
        cluster = self.start_pair()
        submit, data = self.project(8 * CHUNK)
        self.way.lose_replies_after(after * CHUNK)
        command = cluster.begin(*submit)
        wait_until("the upload is held", lambda: self.way.has_lost_a_reply)
        is_folder_sent = bool(cluster.ask("apps")["items"])
        self.assertEqual(is_folder_sent, after > 8)
        cluster.fail_over()

        printed, errors = command.communicate(timeout=90)
        app = printed.strip()
        self.assertEqual(command.returncode, 0, errors)
        cluster.run("wait", app)
        tasks = [it["task"] for it in cluster.ask("status", app)["containers"] if it["task"]]
        self.assertEqual([task["attempt"] for task in tasks], [1])
        self.wait_for_log(digest(data))
        cluster.remove_node()
        self.check_results(app, data)
        cluster.run("storage", "remove", app)
        wait_until("nothing is left of the broken upload", lambda: not self.bucket.packs(), 20)

    def test_a_folder_that_was_being_sent_arrives_through_the_standby(self) -> None:
        self.fail_over_in_mid_upload(after=5)

    def test_outputs_that_were_being_stored_arrive_through_the_standby(self) -> None:
        self.fail_over_in_mid_upload(after=13)

    def test_a_standby_without_the_store_or_the_key_says_what_it_lacks(self) -> None:
        cluster = self.start_pair(is_shared=False)
        cluster.run("secret", "set", "WORD", stdin="anything")
        app, data = self.run_project(MIB)
        cluster.fail_over()

        self.assertIn("standbys need a --store that they share", cluster.run("get", app, code=1)[1])
        refusal = cluster.run("run", "--secret=WORD", "--", "true", code=1)[1]
        self.assertIn("WORD was encrypted by a key that the resource manager lacks", refusal)
        self.assertTrue(self.bucket.has(data.translate(NEXT_BYTE)[:64]))
