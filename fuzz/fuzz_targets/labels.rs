//! Fuzzes a label script's output.
#![no_main]

use creel_common::labels::Labels;

libfuzzer_sys::fuzz_target!(|text: &str| {
    let Ok(labels) = Labels::from_lines(text) else { return };
    let sent = serde_json::to_string(&labels).expect("JSON");
    assert_eq!(serde_json::from_str::<Labels>(&sent).expect("its own JSON"), labels);
});
