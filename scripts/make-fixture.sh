#!/usr/bin/env bash
# Stores a database and a node's directory, as this version writes them, in tests/fixtures/NAME.
# Make one whenever either format changes, and never alter one that is released.
set -euo pipefail
cd "$(dirname "$0")/.."
. scripts/lib.sh

fixture=$PWD/tests/fixtures/${1:?give a name, such as schema-9}
[ ! -e "$fixture" ] || die "$fixture exists"
creel=${CREEL:-$(cargo build --locked && echo "$(target_dir)/debug/creel")}
topology=$PWD/tests/integration/two-packages.xml
scratch=$(mktemp -d -t creel-fixture.XXXXXX)
trap 'jobs -pr | xargs -r kill; wait; rm -rf "$scratch"' EXIT
cd "$scratch"

call() { curl -fsS --noproxy '*' -H "Authorization: Bearer $CREEL_TOKEN" "$CREEL_URL$1" "${@:2}"; }
field() { python3 -c 'import json, sys; print(json.load(sys.stdin)[sys.argv[1]])' "$1"; }
await() { for _ in $(seq 600); do "$@" && return; sleep 0.1; done; die "gave up waiting for: $*"; }

"$creel" rm --data-dir rm --listen 127.0.0.1:0 >rm.out &
await test -s rm.out
CREEL_URL=$(cut -d ' ' -f 3 rm.out) CREEL_TOKEN=$(cat rm/admin.token)
export CREEL_URL CREEL_TOKEN
"$creel" node --rm "$CREEL_URL" --token-file rm/node.token --data-dir a --name a --no-cgroups \
    --listen 127.0.0.1:0 --run-as "$(id -un)" --topology "$topology" --resources 'cpu:4;memory:8GiB' >a.out &
await test -s a.out

"$creel" admin label a disk=ssd
"$creel" admin token create --user gateway --may-act-for '*' --ttl 30d >/dev/null
"$creel" admin token revoke "$("$creel" admin token create --user bob --json | field id)"
cat >job.toml <<'JOB'
[[groups]]
name = "pair"
count = 2
gang = "pair"
command = ["echo", "é \"quoted\""]
JOB
finished=$("$creel" submit job.toml)
has_settled() { [ "$(call "/v1/apps/$finished" | field state)$(call /v1/cluster | field live_containers)" = finished0 ]; }
await has_settled

live=$(call /v1/apps -d '{"name": "unreported", "tags": ["old"]}' | field id)
call "/v1/apps/$live/allocate" >/dev/null -d '{"ask": [
    {"id": "waiting", "count": 2, "nodes": ["elsewhere"], "relax_locality": false},
    {"id": "task", "launch": {"files": [{"path": "text", "content": "before the upgrade\n"}],
     "command": ["sh", "-c", "cat text; while [ -e text ] && [ ! -e go ]; do sleep 0.1; done; exit 7"]}}]}'
has_started() { [[ $(call "/v1/apps/$live/containers") == *'"running"'* ]]; }
await has_started

separator='{'
for path in "/v1/apps/$finished"{,/requests,/containers} '/v1/events?after=0' /v1/admin/{tokens,audit} \
    "/v1/apps/$live/requests/task"; do
    printf '%s"%s": %s\n' "$separator" "$path" "$(call "$path")"
    separator=,
done >replies.raw
python3 - <<'TIDY'
import json
replies = json.loads(open("replies.raw").read() + "}")
del replies["/v1/events?after=0"]["next"]
json.dump(replies, open("replies.json", "w"), indent=1)
TIDY

jobs -p | xargs kill
wait
touch "$(echo a/apps/"$live"/container_*)/go"
await grep -qr '"exit"' a/containers

# With another boot's ID, no process of whatever machine opens it is taken for its supervisor.
python3 - "$(cat /proc/sys/kernel/random/boot_id)" <<'TIDY'
import pathlib, sqlite3, sys
boot = "00000000-0000-0000-0000-000000000000"
for marker in pathlib.Path("a/containers").iterdir():
    marker.write_text(marker.read_text().replace(sys.argv[1], boot))
database = sqlite3.connect("rm/creel.db", isolation_level=None)
database.execute("UPDATE nodes SET boot_id = ?", [boot])
database.execute("VACUUM")
database.close()
TIDY
mkdir -p "$fixture"
cp -R rm a replies.json "$fixture"
