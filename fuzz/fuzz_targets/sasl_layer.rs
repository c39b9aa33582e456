//! Fuzzes what a caller who has a token can send once its frames are signed or encrypted.
#![no_main]

use creel_hadoop::digest::Exchange;
use creel_hadoop::messages::{RequestHeader, Sasl, SaslAuth};
use creel_hadoop::session::{SASL_CALL, Session, VERSION, WITH_SASL, frame};
use creel_hadoop::{Exception, Message, Protection, Security};

fn send(session: &mut Session, state: i32, token: Vec<u8>) -> Result<(), Exception> {
    let header = RequestHeader { call_id: SASL_CALL, ..RequestHeader::default() };
    let auths = vec![SaslAuth { method: "TOKEN".to_owned(), ..SaslAuth::default() }];
    let sasl = Sasl { state, token: Some(token), auths };
    let sent = frame(&[&header.encode_to_vec(), &sasl.encode_to_vec()]).split_off(4);
    let mut first = session.on_received(sent)?;
    while let Some(frame) =
        first.take().map_or_else(|| session.next_unwrapped(), |it| Ok(Some(it)))?
    {
        session.on_frame(&frame, |_| Ok("password".parse().expect("a word")))?;
    }
    Ok(())
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    for protection in [Protection::Integrity, Protection::Privacy] {
        let (identifier, password, nonce) = ("id", "password", "nonce");
        let exchange = Exchange { identifier, password, nonce, client_nonce: "any", protection };
        let mut session = Session::new(nonce.to_owned(), Security::default());
        session.on_preamble([b'h', b'r', b'p', b'c', VERSION, 0, WITH_SASL]).expect("a preamble");
        send(&mut session, Sasl::NEGOTIATE, Vec::new()).expect("an offer");
        send(&mut session, Sasl::INITIATE, exchange.response().into()).expect("a welcome");
        let mut wrapper = exchange.wrapper(false).expect("a layer");
        let mut pieces = input.split_inclusive(|byte| *byte == b'|');
        if pieces
            .all(|it| send(&mut session, Sasl::WRAP, wrapper.wrap(it).expect("its bytes")).is_ok())
        {
            assert!(send(&mut session, Sasl::WRAP, input.to_vec()).is_err());
        }
    }
});
