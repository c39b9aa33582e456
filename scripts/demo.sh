#!/usr/bin/env bash
# Counts the words of this repository's sources on a dev cluster that lasts for the one run.
set -euo pipefail
cd "$(dirname "$0")/.."
. scripts/lib.sh

creel=$(target_dir)/debug/creel
scratch=$(mktemp -d -t creel-demo.XXXXXX)
stop() {
    if [ -n "${cluster:-}" ]; then
        # Ctrl-C may have reached it first.
        kill "$cluster" 2>/dev/null || true
        wait "$cluster" || true
    fi
    rm -rf "$scratch"
}
trap stop EXIT

mkfifo "$scratch/ready"
"$creel" dev --listen 127.0.0.1:0 --data-dir "$scratch/data" >"$scratch/ready" 2>"$scratch/log" &
cluster=$!
if ! read -r -t 60 line <"$scratch/ready"; then
    cat "$scratch/log" >&2
    die "the dev cluster did not start"
fi
CREEL_URL=${line#listening on }
CREEL_TOKEN=$(cat "$scratch/data/admin.token")
export CREEL_URL CREEL_TOKEN

printf '\nA dev cluster is up at %s\n\n' "$CREEL_URL"
"$creel" nodes
echo
python3 examples/wordcount.py cli client common nodemanager rm
echo
"$creel" apps
