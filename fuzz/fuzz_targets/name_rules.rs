//! Fuzzes a site's rules for Kerberos principals, the principals, and its settings' references to each other.
#![no_main]

use creel_hadoop::kerberos::Principal;
use creel_hadoop::{NameRules, Site};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let (principal, rules) = text.split_once('\n').unwrap_or(("a/b@HOME", text));
    let _ = Principal::parse(principal, "host");
    if let Ok(user) = NameRules::parse(rules, "HOME").and_then(|it| it.user_of(principal)) {
        assert!(!user.as_str().contains(['@', '/']));
    }
    let site =
        Site::of([("fs.defaultFS", principal), ("a", rules), ("hadoop.rpc.protection", rules)]);
    let _ = (site.file_systems(), site.protections());
});
