# Shared by the scripts, which source it from the top of the repository.
# shellcheck shell=bash

say() { printf '%s\n' "$*" >&2; }

die() {
    say "error: $*"
    exit 1
}

have() { command -v "$1" >/dev/null; }

has_apt() { have apt-get && have dpkg-query; }

as_root() {
    if [ "$(id -u)" = 0 ]; then
        "$@"
    else
        have sudo || die "there is no sudo; run this as root: $*"
        sudo "$@"
    fi
}

# Installs Debian or Ubuntu packages, saying so. Elsewhere it names them, and fails.
install_packages() {
    has_apt || die "install your system's equivalents of these Debian packages: $*"
    say "Installing what is missing: $*"
    # One broken third-party source must not stop an install from the others.
    as_root apt-get update -qq || say "apt-get update failed; trying the lists that it has"
    as_root env DEBIAN_FRONTEND=noninteractive \
        apt-get install -y -qq --no-install-recommends -o DPkg::Lock::Timeout=120 "$@"
}

# Asks cargo, since CARGO_TARGET_DIR and cargo's own configuration can both move it.
target_dir() {
    cargo metadata --no-deps --format-version 1 |
        python3 -c 'import json, sys; print(json.load(sys.stdin)["target_directory"])'
}

# Makes a Python environment in $1 with the packages listed in $2, unless it is there already.
make_venv() {
    cmp -s "$2" "$1/installed.txt" && return
    python3 -c 'import ensurepip' 2>/dev/null || install_packages python3-venv
    say "Installing the packages of $2 in $1"
    python3 -m venv --clear "$1"
    "$1/bin/pip" install --quiet --requirement "$2"
    cp "$2" "$1/installed.txt"
}

# Installs conda-forge's package $2 in the folder $1, unless it is there already.
install_from_conda_forge() {
    [ "$(cat "$1/installed.txt" 2>/dev/null)" = "$2" ] && return
    have micromamba || die "install micromamba, which fetches $2 from conda-forge"
    say "Installing conda-forge's $2 in $1"
    rm -rf "$1"
    micromamba create --yes --quiet --prefix "$1" --override-channels --channel conda-forge "$2"
    echo "$2" >"$1/installed.txt"
}

# Sets `registry` and `busybox` to those programs of Debian's. They are unpacked and not installed:
# the one would start a service, and the other would replace busybox.
unpack_image_tools() {
    local tools package
    tools=$(target_dir)/image-tools
    if [ ! -e "$tools/ready" ]; then
        has_apt || die "this needs Debian's or Ubuntu's packages docker-registry and busybox-static"
        say "Unpacking docker-registry and busybox-static in $tools"
        rm -rf "$tools"
        mkdir -p "$tools"
        download() { (cd "$tools" && apt-get download -qq docker-registry busybox-static); }
        download || { as_root apt-get update -qq || true; download; }
        for package in "$tools"/*.deb; do dpkg-deb --extract "$package" "$tools"; done
        touch "$tools/ready"
    fi
    registry=$tools/usr/bin/docker-registry
    busybox=$(find "$tools" -type f -path '*/bin/busybox')
}

docker_answers() { have docker && docker info >/dev/null 2>&1; }

# Starts a dev cluster with the binary given, and exports CREEL_URL and CREEL_TOKEN for it.
# It takes the EXIT trap, so the cluster lasts as long as this shell.
start_dev_cluster() {
    local line
    cluster_dir=$(mktemp -d -t creel-dev.XXXXXX)
    trap stop_dev_cluster EXIT
    mkfifo "$cluster_dir/ready"
    # With a state directory of its own, the user's other commands do not find this cluster.
    XDG_STATE_HOME=$cluster_dir/state "$1" dev --listen 127.0.0.1:0 \
        --data-dir "$cluster_dir/data" >"$cluster_dir/ready" 2>"$cluster_dir/log" &
    cluster_pid=$!
    if ! read -r -t 60 line <"$cluster_dir/ready"; then
        cat "$cluster_dir/log" >&2
        die "the dev cluster did not start"
    fi
    CREEL_URL=${line#listening on }
    CREEL_TOKEN=$(cat "$cluster_dir/data/admin.token")
    export CREEL_URL CREEL_TOKEN
}

stop_dev_cluster() {
    if [ -n "${cluster_pid:-}" ]; then
        # Ctrl-C may have reached it first.
        kill "$cluster_pid" 2>/dev/null || true
        wait "$cluster_pid" || true
    fi
    rm -rf "$cluster_dir"
}
