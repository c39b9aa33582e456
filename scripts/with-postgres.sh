#!/usr/bin/env bash
# Runs a command beside a temporary PostgreSQL server, first installing Debian's if there is none.
# The server has default settings, and listens only on a socket in a private folder.
set -euo pipefail
cd "$(dirname "$0")/.."
. scripts/lib.sh

find_programs() {
    { command -v initdb || compgen -G '/usr/lib/postgresql/*/bin/initdb'; } | sort -V | tail -n 1
}
initdb=$(find_programs) || { install_packages postgresql && initdb=$(find_programs); }
bin=$(dirname "$(realpath "$initdb")")

folder=$(mktemp -d -t creel-postgres.XXXXXX)
as_owner=(env --chdir="$folder")
if [ "$(id -u)" = 0 ]; then
    # It refuses to run as root.
    chown nobody "$folder"
    as_owner+=(setpriv --reuid=nobody --regid="$(id -g nobody)" --clear-groups)
fi
stop() {
    "${as_owner[@]}" "$bin/pg_ctl" stop --silent --pgdata=data --mode=immediate || true
    rm -rf "$folder"
}
trap stop EXIT
"${as_owner[@]}" "$bin/initdb" --no-sync --auth=trust --encoding=UTF8 --locale=C --username=creel data >/dev/null
"${as_owner[@]}" "$bin/pg_ctl" start --silent --pgdata=data --log=log --options="-h '' -k '$folder'" ||
    die "PostgreSQL did not start: $(cat "$folder/log")"

export CREEL_TEST_DATABASE_URL="postgres:///postgres?user=creel&host=$folder"
export CREEL_TEST_POSTGRES_BIN=$bin
"$@"
