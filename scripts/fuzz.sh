#!/usr/bin/env bash
# Runs each fuzz target for the seconds given, first installing what is missing.
set -euo pipefail
cd "$(dirname "$0")/.."
. scripts/lib.sh

have c++ || install_packages g++
cargo fuzz --version >/dev/null 2>&1 || cargo install --locked cargo-fuzz

# With no sanitizer it runs on stable Rust, and the parsers have no unsafe code to sanitize.
for target in $(cargo fuzz list); do
    say "+ $target"
    cargo fuzz run --sanitizer none --debug-assertions "$target" -- \
        -max_total_time="$1" -timeout=5 -dict=fuzz/words.dict -verbosity=0 -print_final_stats=1
done
