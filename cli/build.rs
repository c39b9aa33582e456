fn main() {
    println!("cargo::rerun-if-changed=cli/build.rs");
    // The kernel maps code 64 KiB at a time. Sorted by module, what a daemon never runs stays out of its memory.
    if std::env::var("CARGO_CFG_TARGET_OS").is_ok_and(|system| system == "linux") {
        println!("cargo::rustc-link-arg-bins=-Wl,--sort-section=name");
    }
}
