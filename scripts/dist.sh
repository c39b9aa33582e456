#!/usr/bin/env bash
# Builds the Debian package for this machine's release and architecture, and prints its path.
set -euo pipefail
cd "$(dirname "$0")/.."
. scripts/lib.sh

have dpkg-deb ||
    die "make dist builds a .deb, which needs Debian or Ubuntu, and there is no dpkg here." \
        "Use \`cargo install --locked --path .\` instead; see docs/install.md."
scripts/prerequisites.sh >&2
# It brings strip with it.
have dpkg-shlibdeps || install_packages dpkg-dev >&2

profile=${CARGO_PROFILE:-release}
cargo build --locked --profile "$profile"
target=$(target_dir)
if [ "$profile" = dev ]; then creel=$target/debug/creel; else creel=$target/$profile/creel; fi
# Debian sorts a pre-release first only if it follows a tilde.
version=$("$creel" --version | cut -d ' ' -f 2 | tr - '~')
architecture=$(dpkg --print-architecture)

scratch=$(mktemp -d -t creel-dist.XXXXXX)
trap 'rm -rf "$scratch"' EXIT
root=$scratch/root
share=$root/usr/share
doc=$share/doc/creel

install -D -s "$creel" "$root/usr/bin/creel"

add_completions() {
    mkdir -p "$share/${2%/*}"
    "$creel" completions "$1" >"$share/$2"
}
add_completions bash bash-completion/completions/creel
add_completions zsh zsh/vendor-completions/_creel
add_completions fish fish/vendor_completions.d/creel.fish

for unit in creel-rm creel-node; do
    install -D -m 644 "packaging/$unit.service" "$root/usr/lib/systemd/system/$unit.service"
    install -D "packaging/$unit.default" "$root/etc/default/$unit"
done
install -D -m 644 packaging/creel.sysusers "$root/usr/lib/sysusers.d/creel.conf"

# Laid out as in the repository, so that the links between pages work.
mkdir -p "$doc"
tar -c --exclude=__pycache__ ./*.md LICENSE docs examples client/python | tar -x -C "$doc"
cp LICENSE "$doc/copyright"

# dpkg-shlibdeps insists on a source package around it, though it needs nothing from one.
mkdir "$scratch/debian" "$root/DEBIAN"
touch "$scratch/debian/control"
depends=$(cd "$scratch" && dpkg-shlibdeps -O "$root/usr/bin/creel")

cat >"$root/DEBIAN/control" <<CONTROL
Package: creel
Version: $version
Architecture: $architecture
Maintainer: Creel maintainers <maintainers@example.invalid>
Installed-Size: $(du -sk --apparent-size "$root/usr" | cut -f 1)
Depends: ${depends#shlibs:Depends=}
Recommends: ca-certificates
Suggests: python3
Section: admin
Priority: optional
Description: cluster resource manager in the style of Hadoop YARN
 One binary holds the resource manager, the node manager, and the commands
 that run and inspect jobs. Its systemd units are not enabled or started.
CONTROL
(cd "$root" && find usr -type f -print0 | sort -z | xargs -0 md5sum >DEBIAN/md5sums)
(cd "$root" && find etc -type f -printf '/%p\n' | sort >DEBIAN/conffiles)
install packaging/postinst packaging/prerm packaging/postrm "$root/DEBIAN"

# The modes must not depend on the builder's umask.
chmod -R u=rwX,go=rX,a-s "$root"
# These may come to hold a password. systemd reads them as root.
chmod 600 "$root"/etc/default/*
package=$target/dist/creel_${version}_$architecture.deb
mkdir -p "$target/dist"
dpkg-deb --root-owner-group --build "$root" "$package" >/dev/null
echo "$package"
