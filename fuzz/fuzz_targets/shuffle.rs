//! Fuzzes what a reducer sends to a node, what a master gives it, and what a map leaves there.
#![no_main]

use creel_hadoop::shuffle::{Part, Request};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let rest = b" HTTP/1.1\r\nname: mapreduce\r\nversion: 1.0.0\r\nUrlHash: AAAA\r\n\r\n";
    for head in [input, &[b"GET /?job=job_1_0001&reduce=0&map=", input, rest].concat()] {
        if let Some(Ok(request)) = Request::parse(head) {
            assert!(request.maps.iter().all(|map| !map.is_empty() && !map.contains(['/', '.'])));
            assert!(request.verify(input, 1).is_err());
        }
    }
    if let Some(part) = input.first_chunk().and_then(|it| Part::of("map", 0, *it, 1 << 40)) {
        assert!(part.start + part.bytes <= 1 << 40);
    }
});
