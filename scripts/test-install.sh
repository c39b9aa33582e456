#!/usr/bin/env bash
# Runs tests/install, passing any arguments to unittest: `-k Debian` picks the package's tests.
set -euo pipefail
cd "$(dirname "$0")/.."
. scripts/lib.sh

# The package's units are checked with systemd's tools, which need no running systemd.
if have dpkg-deb && ! have systemd-analyze; then install_packages systemd; fi

# A release build takes longer than all of these tests together.
export CARGO_PROFILE=${CARGO_PROFILE:-dev}

# Installs from a path share the usual target directory, so as not to compile everything again.
# The client-only one replaces debug/creel there, and a build links the full binary back.
trap 'cargo build --locked --quiet' EXIT
CARGO_TARGET_DIR=$(target_dir) \
    python3 -B -m unittest discover --verbose --start-directory tests/install "$@"
