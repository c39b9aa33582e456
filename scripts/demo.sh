#!/usr/bin/env bash
# Counts the words of this repository's sources on a dev cluster that lasts for the one run.
set -euo pipefail
cd "$(dirname "$0")/.."
. scripts/lib.sh

creel=$(target_dir)/debug/creel
start_dev_cluster "$creel"

printf '\nA dev cluster is up at %s\n\n' "$CREEL_URL"
"$creel" nodes
echo
python3 examples/wordcount.py cli client common nodemanager rm
echo
"$creel" apps
