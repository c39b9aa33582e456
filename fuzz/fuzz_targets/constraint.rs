//! Fuzzes conditions.
#![no_main]

use creel_common::constraint::{Constraint, Key};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let Ok(constraint) = text.parse::<Constraint>() else { return };
    // It is stored as text, and must mean the same when it is read again.
    let stored: Constraint = constraint.to_string().parse().expect("its own text");
    let values = |key: &Key| key.whole.as_str().get(1..).map(|rest| rest.to_owned().into());
    assert_eq!(stored.holds(&values), constraint.holds(&values));
});
