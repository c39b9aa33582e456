//! One connection, from its first seven bytes through SASL to its calls. It has no I/O.

use std::sync::Arc;

use creel_common::credentials::Secret;
use creel_common::text::quoted;
use prost::Message;
use prost::encoding::{WireType, decode_key, decode_varint, encode_varint};

use crate::decode::within_allowance;
use crate::digest::{self, REALM, Response};
use crate::exception::{Class, Exception};
use crate::kerberos::{self, Accepted};
use crate::messages::{
    ConnectionContext, MethodHeader, RequestHeader, ResponseHeader, Sasl, SaslAuth,
};
use crate::protection::{Protection, Wrapper};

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
/// A ticket lists all of its user's groups, and a layer's frames are larger than what they wrap.
const MAX_SASL_FRAME_BYTES: usize = 128 << 10;

/// What a server asks of its callers.
#[derive(Clone, Default)]
pub struct Security {
    pub least: Protection,
    pub kerberos: Option<Arc<kerberos::Server>>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Identity {
    /// The identifier of a token whose password it has shown that it knows.
    Token(String),
    /// A principal that has shown its ticket, and any other user that it would act for.
    Kerberos { principal: String, acts_for: Option<String> },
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
        // With the class that Hadoop has for this, some of its clients would try again for ever.
        Class::Yarn.saying(format_args!("Creel does not support {method} of {protocol}"))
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
    /// Its ticket is good, and it has been sent the server's proof.
    Accepted(Accepted),
    /// It is to choose a layer.
    Choosing(Accepted),
    /// `None` if it has proved nothing.
    Known(Option<Identity>),
    Open(String),
}

pub struct Session {
    stage: Stage,
    nonce: String,
    security: Security,
    wrapper: Option<Box<dyn Wrapper>>,
    /// What has been unwrapped, from `taken` on. A frame may come in several pieces, or several in one.
    unwrapped: Vec<u8>,
    taken: usize,
    /// Of the last frame, for its reply.
    header: RequestHeader,
}

fn next<T: Message + Default>(input: &mut &[u8]) -> Result<T, Exception> {
    T::decode_length_delimited(input).map_err(|error| Class::BadFrame.saying(error))
}

fn within(prefix: [u8; 4], most: usize) -> Result<usize, Exception> {
    match u32::from_be_bytes(prefix) as usize {
        length if length <= most => Ok(length),
        length => Err(Class::BadFrame
            .saying(format_args!("a frame has {length} bytes, and the limit is {most}"))),
    }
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
    pub fn new(nonce: String, security: Security) -> Self {
        let header = RequestHeader { call_id: -1, ..RequestHeader::default() };
        let (wrapper, unwrapped, taken) = Default::default();
        Self { stage: Stage::Known(None), nonce, security, wrapper, unwrapped, taken, header }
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
        let most = match (self.is_open(), &self.wrapper, &self.security.kerberos) {
            (true, None, _) => MAX_FRAME_BYTES,
            (true, Some(_), _) => MAX_FRAME_BYTES + MAX_SASL_FRAME_BYTES,
            (false, None, None) => MAX_EARLY_FRAME_BYTES,
            (false, ..) => MAX_SASL_FRAME_BYTES,
        };
        within(prefix, most)
    }

    /// Takes a frame as it came. Returns it, unless it wraps others, which [`Self::next_unwrapped`] then has.
    pub fn on_received(&mut self, frame: Vec<u8>) -> Result<Option<Vec<u8>>, Exception> {
        let Some(wrapper) = &mut self.wrapper else { return Ok(Some(frame)) };
        let input = &mut &frame[..];
        let is_sasl = next::<RequestHeader>(input)?.call_id == SASL_CALL;
        let sasl = next::<Sasl>(input).ok().filter(|it| is_sasl && it.state == Sasl::WRAP);
        let plain = sasl.and_then(|it| wrapper.unwrap(&it.token?));
        let plain =
            plain.ok_or_else(|| Class::BadFrame.saying("a frame is not wrapped as was agreed"))?;
        self.unwrapped.drain(..std::mem::take(&mut self.taken));
        self.unwrapped.extend(plain);
        Ok(None)
    }

    pub fn next_unwrapped(&mut self) -> Result<Option<Vec<u8>>, Exception> {
        let Some((prefix, rest)) = self.unwrapped[self.taken..].split_first_chunk() else {
            return Ok(None);
        };
        let frame = rest.get(..within(*prefix, MAX_FRAME_BYTES)?).map(Vec::from);
        self.taken += frame.as_ref().map_or(0, |it| prefix.len() + it.len());
        if self.taken == self.unwrapped.len() {
            (self.unwrapped, self.taken) = Default::default();
        }
        Ok(frame)
    }

    /// An error ends the connection. `password` gives that of a token's identifier.
    pub fn on_frame<'a>(
        &mut self,
        mut frame: &'a [u8],
        password: impl FnOnce(&str) -> Result<Secret, Exception>,
    ) -> Result<Step<'a>, Exception> {
        self.header = next(&mut frame)?;
        match (&self.stage, self.header.call_id) {
            (
                Stage::Negotiating | Stage::Challenged | Stage::Accepted(_) | Stage::Choosing(_),
                SASL_CALL,
            ) => self.on_sasl(&next(&mut frame)?, password),
            (Stage::Known(proved), CONTEXT_CALL) => {
                let ConnectionContext { user, protocol } = next(&mut frame)?;
                let identity = match proved.clone() {
                    Some(Identity::Kerberos { principal, .. }) => {
                        let acts_for =
                            Some(user.name).filter(|it| !it.is_empty() && *it != principal);
                        Identity::Kerberos { principal, acts_for }
                    }
                    proved => proved.unwrap_or(Identity::Claimed(user.name)),
                };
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
        let (method, least) = (sasl.auths.first().map(|auth| &*auth.method), self.security.least);
        let (token, mut wrapper) = (sasl.token.as_deref().unwrap_or_default(), None);
        let no_layer = || Class::AccessControl.saying(needs(least));
        let step = |state, token| Sasl { state, token, auths: Vec::new() };
        let stage = std::mem::replace(&mut self.stage, Stage::Negotiating);
        let (stage, reply) = match (stage, sasl.state, method, &self.security.kerberos) {
            (Stage::Negotiating, Sasl::NEGOTIATE, ..) => {
                (Stage::Challenged, Sasl { auths: self.offers(), ..step(Sasl::NEGOTIATE, None) })
            }
            (Stage::Challenged, Sasl::INITIATE, Some("SIMPLE"), _) => {
                self.stage = Stage::Known(None);
                return Ok(Step::Nothing);
            }
            (Stage::Challenged, Sasl::INITIATE, Some("TOKEN"), _) => {
                let wrong = || Class::InvalidToken.saying("the token is not one of this cluster's");
                let response = Response::parse(token).ok_or_else(wrong)?;
                (response.protection >= least).then_some(()).ok_or_else(no_layer)?;
                let proof;
                (proof, wrapper) = response
                    .verify(&password(&response.identifier)?, &self.nonce)
                    .ok_or_else(wrong)?;
                let known = Stage::Known(Some(Identity::Token(response.identifier)));
                (known, step(Sasl::SUCCESS, Some(proof.into())))
            }
            (Stage::Challenged, Sasl::INITIATE, Some("KERBEROS"), Some(server)) => {
                let refuse = |cause| {
                    Class::AccessControl
                        .saying(format_args!("the Kerberos ticket is refused: {cause}"))
                };
                let mut accepted = server.keytab.accept(token).map_err(refuse)?;
                match std::mem::take(&mut accepted.reply) {
                    proof if proof.is_empty() => {
                        let offer = accepted.offer(least).ok_or_else(no_layer)?;
                        (Stage::Choosing(accepted), step(Sasl::CHALLENGE, Some(offer)))
                    }
                    proof => (Stage::Accepted(accepted), step(Sasl::CHALLENGE, Some(proof))),
                }
            }
            (Stage::Accepted(mut accepted), Sasl::RESPONSE, ..) => {
                let offer = accepted.offer(least).ok_or_else(no_layer)?;
                (Stage::Choosing(accepted), step(Sasl::CHALLENGE, Some(offer)))
            }
            (Stage::Choosing(accepted), Sasl::RESPONSE, ..) => {
                let principal;
                (principal, wrapper) = accepted.finish(token, least).ok_or_else(no_layer)?;
                let identity = Identity::Kerberos { principal, acts_for: None };
                (Stage::Known(Some(identity)), step(Sasl::SUCCESS, None))
            }
            _ => return Err(Class::AccessControl.saying("this way of signing in was not offered")),
        };
        // The last of these replies is still not wrapped.
        let reply = self.reply(Ok(reply.encode_to_vec()));
        (self.stage, self.wrapper) = (stage, wrapper);
        Ok(Step::Send(reply))
    }

    /// SIMPLE is offered even where it is refused, so that a client with no token is told what to do.
    fn offers(&self) -> Vec<SaslAuth> {
        let offer = |method: &str, mechanism: &str, protocol: &str, server: &str| SaslAuth {
            method: method.to_owned(),
            mechanism: mechanism.to_owned(),
            protocol: protocol.to_owned(),
            server_id: server.to_owned(),
            challenge: None,
        };
        let challenge = Some(digest::challenge(&self.nonce, self.security.least).into());
        let token = SaslAuth { challenge, ..offer("TOKEN", "DIGEST-MD5", "", REALM) };
        let principal = self.security.kerberos.iter().map(|it| &it.principal);
        let kerberos = principal.map(|it| offer("KERBEROS", "GSSAPI", &it.service, &it.host));
        [token].into_iter().chain(kerberos).chain([offer("SIMPLE", "", "", "")]).collect()
    }

    /// Once a caller has been admitted: one that only claims a name has no layer to offer.
    pub fn check_protection(&self) -> Result<(), Exception> {
        let is_enough = self.wrapper.is_some() || self.security.least == Protection::Authentication;
        is_enough
            .then_some(())
            .ok_or_else(|| Class::AccessControl.saying(needs(self.security.least)))
    }

    /// To the last frame.
    pub fn reply(&mut self, outcome: Result<Vec<u8>, Exception>) -> Vec<u8> {
        self.wrapped(match outcome {
            Ok(body) => frame(&[&self.header_of(ResponseHeader::SUCCESS).encode_to_vec(), &body]),
            Err(exception) => self.refusal(ResponseHeader::ERROR, exception),
        })
    }

    /// The last thing that is sent on a connection.
    pub fn fatal_reply(&mut self, exception: Exception) -> Vec<u8> {
        self.wrapped(self.refusal(ResponseHeader::FATAL, exception))
    }

    /// If the layer fails, the client gets nothing that it can unwrap, and hangs up.
    fn wrapped(&mut self, reply: Vec<u8>) -> Vec<u8> {
        let Some(wrapper) = &mut self.wrapper else { return reply };
        let token = Some(wrapper.wrap(&reply).unwrap_or_default());
        let header =
            ResponseHeader { call_id: SASL_CALL.cast_unsigned(), ..ResponseHeader::default() };
        frame(&[
            &header.encode_to_vec(),
            &Sasl { state: Sasl::WRAP, token, auths: Vec::new() }.encode_to_vec(),
        ])
    }

    fn refusal(&self, status: i32, Exception { class, message }: Exception) -> Vec<u8> {
        let error_code = match class {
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

fn needs(least: Protection) -> String {
    let name = least.name();
    format!(
        "this port needs a token or a ticket, and hadoop.rpc.protection={name}; `creel yarn-env` sets that"
    )
}
