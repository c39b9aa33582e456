//! One connection, from its first seven bytes through SASL to its calls. It has no I/O.

use creel_common::credentials::Secret;
use creel_common::text::quoted;
use prost::Message;
use prost::encoding::{WireType, decode_key, decode_varint, encode_varint};

use crate::decode::within_allowance;
use crate::digest::{self, REALM, Response};
use crate::exception::{Class, Exception};
use crate::messages::{
    ConnectionContext, MethodHeader, RequestHeader, ResponseHeader, Sasl, SaslAuth,
};

pub const PREAMBLE_BYTES: usize = 7;
pub const VERSION: u8 = 9;
pub const WITH_SASL: u8 = 0xDF;
pub const SASL_CALL: i32 = -33;
pub const CONTEXT_CALL: i32 = -3;
const PING_CALL: i32 = -4;

const MAX_FRAME_BYTES: usize = 4 << 20;
const MAX_FIELDS: usize = 500_000;
/// Until it is known who is calling.
const MAX_EARLY_FRAME_BYTES: usize = 16 << 10;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Identity {
    /// The identifier of a token whose password it has shown that it knows.
    Token(String),
    /// A user name, with no proof.
    Claimed(String),
}

#[derive(Debug)]
pub struct Call<'a> {
    pub protocol: String,
    pub method: String,
    /// The client has sent it before, and had no reply.
    pub is_retry: bool,
    body: &'a [u8],
}

impl Call<'_> {
    pub fn request<T: Message + Default>(&self) -> Result<T, Exception> {
        let (mut message, mut room) = (self.body, MAX_FIELDS);
        if decode_varint(&mut message).is_ok()
            && count_fields(message, 0, &mut room).is_none()
            && room == 0
        {
            return Err(
                Class::Yarn.saying(format_args!("the limit is {MAX_FIELDS} fields in a call"))
            );
        }
        within_allowance(self.body)?.map_err(|error| Class::BadFrame.saying(error))
    }

    pub fn unsupported(&self) -> Exception {
        let (method, protocol) = (quoted(&self.method), self.protocol.rsplit('.').next());
        let protocol = protocol.unwrap_or_default().trim_end_matches("PB");
        Class::NoSuchMethod.saying(format_args!("Creel does not support {method} of {protocol}"))
    }
}

/// Takes one from `room` for each field, and for each in those that look like messages. This bounds
/// the work of answering a call.
fn count_fields(mut message: &[u8], depth: u8, room: &mut usize) -> Option<()> {
    const DEEPEST: u8 = 6;
    while !message.is_empty() {
        *room = room.checked_sub(1)?;
        let length = match decode_key(&mut message).ok()?.1 {
            WireType::Varint => decode_varint(&mut message).map(|_| 0).ok()?,
            WireType::ThirtyTwoBit => 4,
            WireType::SixtyFourBit => 8,
            WireType::LengthDelimited => {
                let length = decode_varint(&mut message).ok()?.try_into().ok()?;
                // Text is no message, and costs only its bytes.
                let _ = (depth < DEEPEST)
                    .then(|| count_fields(message.get(..length)?, depth + 1, room));
                length
            }
            WireType::StartGroup | WireType::EndGroup => 0,
        };
        message.split_off(..length)?;
    }
    Some(()).filter(|()| *room > 0)
}

/// What a frame asks of the server.
#[derive(Debug)]
pub enum Step<'a> {
    Nothing,
    Send(Vec<u8>),
    /// The caller is known, and would use this protocol.
    Admit(Identity, String),
    Call(Call<'a>),
}

enum Stage {
    Negotiating,
    Challenged,
    /// With the token's identifier, if it has shown one.
    Known(Option<String>),
    Open(String),
}

pub struct Session {
    stage: Stage,
    nonce: String,
    /// Of the last frame, for its reply.
    header: RequestHeader,
}

fn next<T: Message + Default>(input: &mut &[u8]) -> Result<T, Exception> {
    T::decode_length_delimited(input).map_err(|error| Class::BadFrame.saying(error))
}

/// Messages, each after its length, and all after theirs.
pub fn frame(messages: &[&[u8]]) -> Vec<u8> {
    let mut frame = vec![0; 4];
    for message in messages {
        encode_varint(message.len() as u64, &mut frame);
        frame.extend_from_slice(message);
    }
    let length = (frame.len() - 4) as u32;
    frame[..4].copy_from_slice(&length.to_be_bytes());
    frame
}

impl Session {
    /// `nonce` must be fresh.
    pub fn new(nonce: String) -> Self {
        let header = RequestHeader { call_id: -1, ..RequestHeader::default() };
        Self { stage: Stage::Known(None), nonce, header }
    }

    pub fn on_preamble(&mut self, preamble: [u8; PREAMBLE_BYTES]) -> Result<(), Exception> {
        self.stage = match preamble {
            [b'h', b'r', b'p', b'c', VERSION, _, WITH_SASL] => Stage::Negotiating,
            [b'h', b'r', b'p', b'c', VERSION, _, 0] => Stage::Known(None),
            _ => {
                let detail = format!("this port speaks version {VERSION} of Hadoop's RPC");
                return Err(Class::VersionMismatch.saying(detail));
            }
        };
        Ok(())
    }

    pub fn is_open(&self) -> bool {
        matches!(self.stage, Stage::Open(_))
    }

    /// The length of the frame that begins with these bytes, if it is allowed.
    pub fn length(&self, prefix: [u8; 4]) -> Result<usize, Exception> {
        let most = if self.is_open() { MAX_FRAME_BYTES } else { MAX_EARLY_FRAME_BYTES };
        match u32::from_be_bytes(prefix) as usize {
            length if length <= most => Ok(length),
            length => Err(Class::BadFrame
                .saying(format_args!("a frame has {length} bytes, and the limit is {most}"))),
        }
    }

    /// An error ends the connection. `password` gives that of a token's identifier.
    pub fn on_frame<'a>(
        &mut self,
        mut frame: &'a [u8],
        password: impl FnOnce(&str) -> Result<Secret, Exception>,
    ) -> Result<Step<'a>, Exception> {
        self.header = next(&mut frame)?;
        match (&self.stage, self.header.call_id) {
            (Stage::Negotiating | Stage::Challenged, SASL_CALL) => {
                self.on_sasl(&next(&mut frame)?, password)
            }
            (Stage::Known(identifier), CONTEXT_CALL) => {
                let ConnectionContext { user, protocol } = next(&mut frame)?;
                let identity =
                    identifier.clone().map_or(Identity::Claimed(user.name), Identity::Token);
                self.stage = Stage::Open(protocol.clone());
                Ok(Step::Admit(identity, protocol))
            }
            (Stage::Open(_), PING_CALL) => Ok(Step::Nothing),
            (Stage::Open(protocol), 0..) => {
                // The protocol is the one that was admitted, whatever the call says.
                let MethodHeader { method, .. } = next(&mut frame)?;
                let is_retry = self.header.retry_count > 0;
                Ok(Step::Call(Call { protocol: protocol.clone(), method, is_retry, body: frame }))
            }
            (_, id) => Err(Class::BadFrame.saying(format_args!("call {id} is out of turn"))),
        }
    }

    fn on_sasl(
        &mut self,
        sasl: &Sasl,
        password: impl FnOnce(&str) -> Result<Secret, Exception>,
    ) -> Result<Step<'static>, Exception> {
        let method = sasl.auths.first().map(|auth| &*auth.method);
        let reply = match (&self.stage, sasl.state, method) {
            (Stage::Negotiating, Sasl::NEGOTIATE, _) => {
                self.stage = Stage::Challenged;
                Sasl { state: Sasl::NEGOTIATE, token: None, auths: self.offers() }
            }
            (Stage::Challenged, Sasl::INITIATE, Some("SIMPLE")) => {
                self.stage = Stage::Known(None);
                return Ok(Step::Nothing);
            }
            (Stage::Challenged, Sasl::INITIATE, Some("TOKEN")) => {
                let wrong = || Class::InvalidToken.saying("the token is not one of this cluster's");
                let response = sasl.token.as_deref().and_then(Response::parse).ok_or_else(wrong)?;
                let proof = response.verify(&password(&response.identifier)?, &self.nonce);
                let token = Some(proof.ok_or_else(wrong)?.into());
                self.stage = Stage::Known(Some(response.identifier));
                Sasl { state: Sasl::SUCCESS, token, auths: Vec::new() }
            }
            _ => return Err(Class::AccessControl.saying("Creel takes only tokens, by DIGEST-MD5")),
        };
        Ok(Step::Send(self.reply(Ok(reply.encode_to_vec()))))
    }

    /// SIMPLE is offered even where it is refused, so that a client with no token is told what to do.
    fn offers(&self) -> Vec<SaslAuth> {
        let token = SaslAuth {
            method: "TOKEN".to_owned(),
            mechanism: "DIGEST-MD5".to_owned(),
            protocol: String::new(),
            server_id: REALM.to_owned(),
            challenge: Some(digest::challenge(&self.nonce).into()),
        };
        vec![token, SaslAuth { method: "SIMPLE".to_owned(), ..SaslAuth::default() }]
    }

    /// To the last frame.
    pub fn reply(&self, outcome: Result<Vec<u8>, Exception>) -> Vec<u8> {
        match outcome {
            Ok(body) => frame(&[&self.header_of(ResponseHeader::SUCCESS).encode_to_vec(), &body]),
            Err(exception) => self.refusal(ResponseHeader::ERROR, exception),
        }
    }

    /// The last thing that is sent on a connection.
    pub fn fatal_reply(&self, exception: Exception) -> Vec<u8> {
        self.refusal(ResponseHeader::FATAL, exception)
    }

    fn refusal(&self, status: i32, Exception { class, message }: Exception) -> Vec<u8> {
        let error_code = match class {
            Class::NoSuchMethod => 2,
            Class::NoSuchProtocol => 3,
            _ if status == ResponseHeader::ERROR => 1,
            Class::VersionMismatch => 14,
            Class::AccessControl | Class::InvalidToken => 15,
            _ => 10,
        };
        let header = ResponseHeader {
            class: Some(class.name()),
            message: Some(message),
            error_code: Some(error_code),
            ..self.header_of(status)
        };
        frame(&[&header.encode_to_vec()])
    }

    fn header_of(&self, status: i32) -> ResponseHeader {
        ResponseHeader {
            call_id: self.header.call_id.cast_unsigned(),
            status,
            version: VERSION.into(),
            client_id: self.header.client_id.clone(),
            retry_count: self.header.retry_count,
            ..ResponseHeader::default()
        }
    }
}
