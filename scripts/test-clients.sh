#!/usr/bin/env bash
# Runs one suite of tests/clients, which drive Creel with other people's software. It first
# installs what that needs. Further arguments go to unittest: `-k kill` picks tests by name.
set -euo pipefail
cd "$(dirname "$0")/.."
. scripts/lib.sh

suite=$1
shift
case $suite in
dashboard) have chromium || install_packages chromium fonts-dejavu-core ;;
spark) have javac || install_packages default-jdk-headless ;;
tools) /usr/bin/python3 -c 'import torch' 2>/dev/null || install_packages python3-torch ;;
esac

target=$(target_dir)
make_venv "$target/$suite-venv" "tests/clients/requirements-$suite.txt"
CREEL_BINARY=${CREEL_BINARY:-$target/debug/creel} no_proxy='*' "$target/$suite-venv/bin/python" -B \
    -m unittest discover --verbose --start-directory tests/clients --pattern "test_$suite*.py" "$@"
