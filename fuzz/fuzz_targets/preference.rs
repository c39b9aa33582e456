//! Fuzzes items of `prefer`.
#![no_main]

use creel_common::constraint::{Key, Preference};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let Ok(preference) = text.parse::<Preference>() else { return };
    let stored: Preference = preference.to_string().parse().expect("its own text");
    let values = |key: &Key| key.whole.as_str().get(1..).map(|rest| rest.to_owned().into());
    assert_eq!(stored.score(&values), preference.score(&values));
    assert!(stored.score(&values).is_none_or(f64::is_finite));
});
