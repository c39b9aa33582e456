//! Fuzzes `--resources`, and its form in a file.
#![no_main]

use creel_common::resources::Offer;

libfuzzer_sys::fuzz_target!(|text: &str| {
    let mut offer = Offer::machine(2, 1024);
    if offer.override_from(&serde_json::from_str(text).unwrap_or_else(|_| text.into())).is_ok() {
        creel_fuzz::assert_can_be_sent(&offer);
    }
});
