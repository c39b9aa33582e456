#!/usr/bin/env bash
# Makes a base image with no registry, unless it is there already, and prints its name.
# It is of this machine's own release, so that binaries built here run in it.
set -euo pipefail
cd "$(dirname "$0")/.."
. scripts/lib.sh

has_apt || die "local base images need Debian or Ubuntu; use BASES=public"
. /etc/os-release
suite=${UBUNTU_CODENAME:-$VERSION_CODENAME}
image=creel-test-base:$suite

if ! docker image inspect "$image" >/dev/null 2>&1; then
    PATH=$PATH:/usr/sbin
    have debootstrap || install_packages debootstrap >&2
    # Ubuntu keeps hwloc in universe.
    components=main${UBUNTU_CODENAME:+,universe}
    # With no package lists this is empty, and debootstrap uses its own default.
    # shellcheck disable=SC2016
    mirror=$(apt-get indextargets --format '$(ORIGIN) $(REPO_URI)' "Codename: $suite" |
        awk '!found && $1 ~ /^(Debian|Ubuntu)$/ && $2 ~ /^https?:/ { print $2; found = 1 }')

    say "Making $image with debootstrap; later runs reuse it"
    # /tmp is often mounted nodev or noexec, which debootstrap refuses.
    scratch=$(mktemp -d -p /var/tmp creel-base.XXXXXX)
    trap 'as_root rm -rf --one-file-system "$scratch"' EXIT
    if ! as_root debootstrap --variant=minbase --components="$components" \
        "$suite" "$scratch/root" ${mirror:+"$mirror"} >"$scratch/log" 2>&1; then
        tail -n 20 "$scratch/log" >&2
        die "debootstrap failed"
    fi
    as_root tar -C "$scratch/root" --exclude='./var/cache/apt/archives/*.deb' -c . >"$scratch/tar"
    docker import "$scratch/tar" "$image" >/dev/null
fi
echo "$image"
