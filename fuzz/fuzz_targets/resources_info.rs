//! Fuzzes `--resources-info`, and its form in a file.
#![no_main]

use creel_common::resources::Offer;

libfuzzer_sys::fuzz_target!(|text: &str| {
    let mut offer = Offer::machine(2, 1024);
    offer.override_with("gpu:{a,b};ports:[0-100]").expect("a sound offer");
    let capacity = offer.capacity();
    if offer.describe_from(&serde_json::from_str(text).unwrap_or_else(|_| text.into())).is_ok() {
        assert_eq!(offer.capacity(), capacity);
        creel_fuzz::assert_can_be_sent(&offer);
    }
});
