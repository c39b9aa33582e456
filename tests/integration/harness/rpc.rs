//! A client of Hadoop's RPC, with no more than the tests need.

use std::io::{Read, Write};
use std::net::TcpStream;

use creel_hadoop::digest::Exchange;
use creel_hadoop::messages::*;
use creel_hadoop::session::{CONTEXT_CALL, SASL_CALL, VERSION, WITH_SASL, frame};
use creel_hadoop::{CLIENT_PROTOCOL, Message};
use serde_json::json;

use super::{Api, text};

pub struct Rpc {
    pub socket: TcpStream,
    pub retry_count: i32,
}

/// An exception's class, without its package, and its message.
pub type Thrown = String;

#[track_caller]
pub fn assert_throws<T>(result: Result<T, Thrown>, class: &str, part: &str) {
    let thrown = result.err().expect("an exception");
    assert!(thrown.starts_with(&format!("{class}: ")) && thrown.contains(part), "{thrown}");
}

/// The resource manager's address, and a Hadoop token that stands for this one.
pub fn yarn_access(api: &Api) -> (String, Token) {
    let access = api.post("/v1/yarn/access", json!({}));
    let password = text(&access["password"]).parse().unwrap();
    (
        format!("127.0.0.1:{}", access["port"]),
        Token::new("", text(&access["identifier"]), &password, ""),
    )
}

impl Rpc {
    pub fn client(api: &Api) -> Self {
        let (address, token) = yarn_access(api);
        Self::open(&address, CLIENT_PROTOCOL, Some(&token)).unwrap()
    }

    /// With no token, it claims to be alice.
    pub fn open(address: &str, protocol: &str, token: Option<&Token>) -> Result<Self, Thrown> {
        let mut rpc = Self { socket: TcpStream::connect(address).unwrap(), retry_count: 0 };
        let auth = if token.is_some() { WITH_SASL } else { 0 };
        rpc.socket.write_all(&[b'h', b'r', b'p', b'c', VERSION, 0, auth]).unwrap();
        if let Some(token) = token {
            rpc.send(
                SASL_CALL,
                &[Sasl { state: Sasl::NEGOTIATE, ..Sasl::default() }.encode_to_vec()],
            );
            let offer = rpc.receive::<Sasl>()?.auths.remove(0);
            let challenge = String::from_utf8(offer.challenge.clone().unwrap()).unwrap();
            let exchange = Exchange {
                identifier: str::from_utf8(&token.identifier).unwrap(),
                password: str::from_utf8(&token.password).unwrap(),
                nonce: challenge.split("nonce=\"").nth(1).unwrap().split('"').next().unwrap(),
                client_nonce: "any",
                protection: Default::default(),
            };
            let proof = Sasl {
                state: Sasl::INITIATE,
                token: Some(exchange.response().into()),
                auths: vec![offer],
            };
            rpc.send(SASL_CALL, &[proof.encode_to_vec()]);
            rpc.receive::<Sasl>()?;
        }
        let user = UserInformation { name: "alice".to_owned() };
        rpc.send(
            CONTEXT_CALL,
            &[ConnectionContext { user, protocol: protocol.to_owned() }.encode_to_vec()],
        );
        Ok(rpc)
    }

    fn send(&mut self, call_id: i32, messages: &[Vec<u8>]) {
        let header =
            RequestHeader { call_id, retry_count: self.retry_count, ..RequestHeader::default() }
                .encode_to_vec();
        let all = Vec::from_iter([&header].into_iter().chain(messages).map(Vec::as_slice));
        self.socket.write_all(&frame(&all)).unwrap();
    }

    pub fn receive<T: Message + Default>(&mut self) -> Result<T, Thrown> {
        let mut length = [0; 4];
        self.socket.read_exact(&mut length).unwrap();
        let mut bytes = vec![0; u32::from_be_bytes(length) as usize];
        self.socket.read_exact(&mut bytes).unwrap();
        let rest = &mut &bytes[..];
        match ResponseHeader::decode_length_delimited(&mut *rest).unwrap() {
            ResponseHeader { class: Some(class), message, .. } => {
                Err(format!("{}: {}", class.rsplit(['.', '$']).next().unwrap(), message.unwrap()))
            }
            _ => Ok(T::decode_length_delimited(rest).unwrap()),
        }
    }

    /// Makes a call, and leaves its reply to be received.
    pub fn begin(&mut self, method: &str, request: &impl Message) {
        self.begin_encoded(method, request.encode_to_vec());
    }

    pub fn begin_encoded(&mut self, method: &str, request: Vec<u8>) {
        let header = MethodHeader { method: method.to_owned(), ..MethodHeader::default() };
        self.send(1, &[header.encode_to_vec(), request]);
    }

    pub fn call<T: Message + Default>(
        &mut self,
        method: &str,
        request: &impl Message,
    ) -> Result<T, Thrown> {
        self.begin(method, request);
        self.receive()
    }

    pub fn submit(&mut self, context: SubmissionContext) -> ApplicationId {
        let id = self.call::<NewApplication>("getNewApplication", &Empty {}).unwrap().id;
        let context = SubmissionContext { id: id.clone(), ..context };
        self.call::<Empty>("submitApplication", &SubmitRequest { context }).unwrap();
        id
    }

    pub fn report(&mut self, id: &ApplicationId) -> ApplicationReport {
        let request = AboutApplication { id: id.clone() };
        self.call::<ApplicationReports>("getApplicationReport", &request).unwrap().items.remove(0)
    }
}
