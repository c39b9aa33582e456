"""Each way of installing that docs/install.md describes. Run it with `make test-install`."""

from __future__ import annotations

import io
import json
import os
import re
import shutil
import signal
import subprocess
import tarfile
import tempfile
import unittest
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
TARGET = Path(os.environ["CARGO_TARGET_DIR"])
# Everything is installed and run here, outside the checkout. It goes when Python exits.
SCRATCH = tempfile.TemporaryDirectory(prefix="creel-install.")

# TERM then cleans up, as Ctrl-C does.
signal.signal(signal.SIGTERM, signal.default_int_handler)


def new_directory() -> Path:
    return Path(tempfile.mkdtemp(dir=SCRATCH.name))


def output(*command: str | Path, cwd: Path | None = None, **variables: str) -> str:
    """Runs a command that must succeed, by default in an empty directory."""
    env = {**os.environ, "XDG_STATE_HOME": SCRATCH.name, **variables}
    with subprocess.Popen(
        command,
        cwd=cwd or new_directory(),
        env=env,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            printed, _ = process.communicate()
        finally:
            # Unlike the KILL of subprocess.run, this lets a shell stop its cluster.
            process.terminate()
    if process.returncode != 0:
        raise AssertionError(f"{command} exited with {process.returncode}:\n{printed[-4000:]}")
    return printed


def on_cluster(server: Path, *command: str | Path) -> str:
    """Runs a command against a new dev cluster of the binary `server`."""
    script = '. "$0"; start_dev_cluster "$1"; shift; timeout --foreground 120 "$@"'
    return output("bash", "-euc", script, ROOT / "scripts/lib.sh", server, *command)


def cargo_install(*args: str, target: Path = TARGET, **variables: str) -> tuple[Path, list[Any]]:
    """Returns the installed binary, and Cargo's messages."""
    prefix = new_directory()
    # A debug build reuses the dependencies that the other tests compiled.
    flags = ["--locked", "--debug", "--target-dir", target, "--root", prefix]
    printed = output(
        "cargo", "install", *flags, "--message-format=json", *args, cwd=ROOT, **variables
    )
    return prefix / "bin/creel", [json.loads(line) for line in printed.splitlines()]


def libraries(binary: Path) -> list[str]:
    """The shared libraries that a binary itself names."""
    return re.findall(r"NEEDED\s+(\S+)", output("objdump", "--private-headers", binary))


class InstallTest(unittest.TestCase):
    def assert_runs_a_command(self, client: Path, server: Path) -> None:
        printed = on_cluster(server, client, "run", "-n", "2", "--", "expr", "1234", "*", "5678")
        self.assertEqual(printed.count(str(1234 * 5678)), 2, printed)

    def assert_runs_jobs(self, creel: Path, examples: Path = ROOT / "examples") -> None:
        self.assert_runs_a_command(creel, creel)
        copy = shutil.copytree(examples, new_directory() / "examples")
        printed = on_cluster(creel, creel, "submit", "--follow", copy / "sweep.toml")
        self.assertEqual(len(set(re.findall(r"rate ([\d.]+): \d+ steps", printed))), 8, printed)


class CargoInstall(InstallTest):
    def test_from_a_path(self) -> None:
        creel, _ = cargo_install("--path", ".")
        self.assert_runs_jobs(creel)

    def test_from_git(self) -> None:
        # Cargo clones the repository, so this tests the committed HEAD and not the working tree.
        # In a shared target directory it would take either one's crates for the other's, so it
        # gets a copy with only the dependencies.
        with tempfile.TemporaryDirectory(prefix="git-install.", dir=TARGET) as target:
            ours = shutil.ignore_patterns("creel*", "libcreel*", "integration-*", "incremental")
            shutil.copytree(TARGET / "debug", Path(target, "debug"), ignore=ours)
            creel, messages = cargo_install("--git", ROOT.as_uri(), "creel", target=Path(target))
        reused = [m["package_id"] for m in messages if m.get("fresh")]
        self.assertEqual([name for name in reused if not name.startswith("registry+")], [])
        self.assert_runs_jobs(creel)


class ClientOnly(InstallTest):
    @classmethod
    def setUpClass(cls) -> None:
        cls.full, _ = cargo_install("--path", ".")
        cls.hidden = {"PKG_CONFIG_LIBDIR": str(new_directory()), "PKG_CONFIG_PATH": ""}
        cls.client, cls.messages = cargo_install(
            "--path", ".", "--no-default-features", **cls.hidden
        )

    def test_needs_no_hwloc(self) -> None:
        self.assertIn("hwloc", output("pkg-config", "--list-all"))
        self.assertNotIn("hwloc", output("pkg-config", "--list-all", **self.hidden))
        self.assertIn("libhwloc", " ".join(libraries(self.full)))
        self.assertNotRegex(" ".join(libraries(self.client)), "libhwloc|libudev")

    def test_builds_without_warnings(self) -> None:
        warnings = [m["message"]["rendered"] for m in self.messages if "message" in m]
        self.assertEqual(len(warnings), 0, "\n" + "".join(warnings))

    def test_runs_a_command_on_a_full_cluster(self) -> None:
        self.assert_runs_a_command(self.client, self.full)


@unittest.skipUnless(shutil.which("dpkg-deb"), "there is no dpkg here to build a .deb with")
class DebianPackage(InstallTest):
    @classmethod
    def setUpClass(cls) -> None:
        cls.package = Path(output("make", "--silent", "dist", cwd=ROOT).splitlines()[-1])
        cls.root = new_directory()
        output("dpkg-deb", "--extract", cls.package, cls.root)
        cls.creel = cls.root / "usr/bin/creel"
        cls.share = cls.root / "usr/share"

    def field(self, name: str) -> str:
        return output("dpkg-deb", "--field", self.package, name).strip()

    def test_runs_its_own_example(self) -> None:
        self.assert_runs_jobs(self.creel, self.share / "doc/creel/examples")

    def test_is_named_for_its_version_and_architecture(self) -> None:
        version = self.field("Version")
        architecture = output("dpkg", "--print-architecture").strip()
        self.assertEqual(self.package, TARGET / f"dist/creel_{version}_{architecture}.deb")
        self.assertEqual(output(self.creel, "--version"), f"creel {version.replace('~', '-')}\n")

    def test_depends_on_the_package_of_each_library(self) -> None:
        depends = self.field("Depends")
        names = [entry.split()[0] for entry in depends.split(",")]
        provided = {Path(file).name for file in output("dpkg", "--listfiles", *names).split()}
        self.assertIn("libhwloc", depends)
        self.assertEqual(set(libraries(self.creel)) - provided, set(), depends)
        self.assertEqual(self.field("Recommends"), "ca-certificates")

    def test_installs_here_without_anything_more(self) -> None:
        control = new_directory() / "control"
        control.write_text("Source: creel\n")
        # This compares the versions too, with those that are installed.
        printed = output("dpkg-checkbuilddeps", "-I", "-d", self.field("Depends"), control)
        self.assertEqual(printed, "")

    def test_only_root_can_change_its_files(self) -> None:
        archive = subprocess.check_output(["dpkg-deb", "--fsys-tarfile", self.package])
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            self.assertEqual({(file.uid, file.gid) for file in files}, {(0, 0)})
            self.assertEqual({file.mode for file in files}, {0o644, 0o755})

    def test_the_binary_is_stripped(self) -> None:
        self.assertIn("no symbols", output("objdump", "--syms", self.creel, LC_ALL="C"))

    def test_holds_the_manual_and_the_licence(self) -> None:
        doc = self.share / "doc/creel"
        for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
            self.assertEqual((doc / page.relative_to(ROOT)).read_bytes(), page.read_bytes())
        self.assertEqual((doc / "copyright").read_bytes(), (ROOT / "LICENSE").read_bytes())

    def test_holds_each_shells_completions(self) -> None:
        for shell, path in {
            "bash": "bash-completion/completions/creel",
            "zsh": "zsh/vendor-completions/_creel",
            "fish": "fish/vendor_completions.d/creel.fish",
        }.items():
            expected = output(self.creel, "completions", shell)
            self.assertEqual((self.share / path).read_text(), expected, shell)

    def test_bash_completes_a_command(self) -> None:
        script = """
            . "$0"
            [[ $(complete -p creel) =~ -F\\ ([^ ]+) ]]
            COMP_WORDS=(creel subm) COMP_CWORD=1
            "${BASH_REMATCH[1]}" creel subm creel
            echo "${COMPREPLY[@]}"
        """
        completions = self.share / "bash-completion/completions/creel"
        self.assertEqual(output("bash", "-ec", script, completions), "submit\n")
