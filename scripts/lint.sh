#!/usr/bin/env bash
# Runs every formatter's check and every linter, first installing those that are missing.
set -euo pipefail
cd "$(dirname "$0")/.."
. scripts/lib.sh

need_component() {
    cargo "$2" --version >/dev/null 2>&1 && return
    have rustup || die "install $1 for this Rust toolchain"
    say "Installing what is missing: $1"
    rustup component add "$1"
}
need_component rustfmt fmt
need_component clippy clippy
# The fuzz targets build libFuzzer.
have c++ || install_packages g++

venv=$(target_dir)/lint-venv
make_venv "$venv" scripts/lint-requirements.txt

failed=()
check() {
    say "+ $*"
    "$@" || failed+=("${1##*/} $2")
}
check cargo fmt --all --check
check cargo clippy --locked --workspace --all-targets -- -D warnings
check "$venv/bin/ruff" check
check "$venv/bin/ruff" format --check
check "$venv/bin/mypy" --strict
[ ${#failed[@]} = 0 ] || die "these checks failed:$(printf '\n  %s' "${failed[@]}")"
