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

docker_answers() { have docker && docker info >/dev/null 2>&1; }
