//! Fuzzes all that a peer can send over Hadoop's RPC: frames, SASL, requests and credentials.
#![no_main]

use creel_common::credentials::Secret;
use creel_hadoop::messages::{
    AllocateRequest, ContainerLaunchContext, Credentials, StartRequests, SubmitRequest,
};
use creel_hadoop::session::{Session, Step, VERSION, WITH_SASL};
use creel_hadoop::{Call, Message, Security};

fn launch(context: ContainerLaunchContext) {
    if let Ok(spec) = context.read().and_then(|it| it.into_spec()) {
        let _ = spec.validate(None);
    }
}

fn read(call: &Call<'_>) {
    if let Ok(request) = call.request::<AllocateRequest>() {
        request.ask.iter().for_each(|row| drop(row.size.size()));
    }
    if let Ok(request) = call.request::<SubmitRequest>() {
        launch(request.context.launch);
    }
    if let Ok(requests) = call.request::<StartRequests>() {
        requests.items.into_iter().for_each(|it| launch(it.launch));
    }
}

fn converse(mut input: &[u8], auth: u8) -> Option<()> {
    let mut session = Session::new("nonce".to_owned(), Security::default());
    session.on_preamble([b'h', b'r', b'p', b'c', VERSION, 0, auth]).ok()?;
    loop {
        // One byte of length, so that mutations reach later frames.
        let length = session.length([0, 0, 0, *input.split_off_first()?]).ok()?;
        match session.on_frame(input.split_off(..length)?, |_| {
            Ok("password".parse::<Secret>().expect("a word"))
        }) {
            Ok(Step::Call(call)) => read(&call),
            Ok(_) => {}
            Err(exception) => return session.fatal_reply(exception).first().map(drop),
        }
    }
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    converse(input, 0);
    // As a call's body, which then needs no frames around it to be found.
    AllocateRequest::decode(input)
        .iter()
        .flat_map(|it| &it.ask)
        .for_each(|row| drop(row.size.size()));
    converse(input, WITH_SASL);
    ContainerLaunchContext::decode(input).into_iter().for_each(launch);
    if let Ok(read) = Credentials::read(&[b"HDTS", input].concat()) {
        // Format 0 cannot hold an entry with no token, which format 1 can.
        let again = Credentials::read(&read.to_bytes()).expect("its own bytes");
        assert!(again.each_token().eq(read.each_token()));
        assert_eq!(again.to_bytes(), read.to_bytes());
        read.each_token().for_each(|token| drop(token.delegation()));
    }
});
