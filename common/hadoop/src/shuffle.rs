//! MapReduce's shuffle, by which a reducer asks a node for its part of what maps wrote. It has no I/O.

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use creel_common::ids::AppId;
use ring::hmac::{self, HMAC_SHA1_FOR_LEGACY_USE_ONLY, Key};

use crate::messages::Token;
use crate::writable::{write_count, write_counted};

pub const SERVICE: &str = "mapreduce_shuffle";
pub const MAX_HEAD_BYTES: usize = 64 << 10;
/// Of one reducer's record in `file.out.index`.
pub const RECORD_BYTES: usize = 24;
const MAX_HEADERS: usize = 64;
const VERSION: [(&str, &str); 2] = [("name", "mapreduce"), ("version", "1.0.0")];

/// A status of HTTP's, and why.
#[derive(Debug, PartialEq, Eq)]
pub struct Refusal(pub u16, pub &'static str);

impl Refusal {
    /// It is the same for a job that is not here, so it tells nothing of other jobs.
    pub const NOT_SIGNED: Self = Self(401, "the request is not signed with this job's token");
    pub const NO_OUTPUT: Self = Self(500, "this node has no such output of a map");

    pub fn reply(&self) -> Vec<u8> {
        let Self(status, cause) = self;
        (head(&format!("{status} Refused"), cause.len() as u64, "") + cause).into_bytes()
    }
}

fn head(status: &str, bytes: u64, more: &str) -> String {
    let version = String::from_iter(VERSION.map(|(name, value)| format!("{name}: {value}\r\n")));
    format!(
        "HTTP/1.1 {status}\r\n{version}{more}Content-Length: {bytes}\r\nConnection: close\r\n\r\n"
    )
}

#[derive(Debug)]
pub struct Request {
    pub app: AppId,
    pub reducer: u32,
    /// Each is an attempt's ID, and is fit to name a folder.
    pub maps: Vec<String>,
    target: String,
    signature: String,
}

impl Request {
    /// `None` until its head is whole.
    pub fn parse(bytes: &[u8]) -> Option<Result<Self, Refusal>> {
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut head = httparse::Request::new(&mut headers);
        match head.parse(bytes) {
            Ok(httparse::Status::Complete(_)) => Some(Self::of(&head)),
            Ok(httparse::Status::Partial) if bytes.len() < MAX_HEAD_BYTES => None,
            _ => Some(Err(Refusal(400, "this is not HTTP, or it passes 64 KiB"))),
        }
    }

    fn of(head: &httparse::Request<'_, '_>) -> Result<Self, Refusal> {
        let header = |name: &str| {
            let found = head.headers.iter().find(|it| it.name.eq_ignore_ascii_case(name));
            str::from_utf8(found?.value).ok()
        };
        if head.method != Some("GET") || VERSION.iter().any(|(name, it)| header(name) != Some(it)) {
            return Err(Refusal(
                400,
                "this port serves only GETs of MapReduce's shuffle, version 1.0.0",
            ));
        }
        let target = head.path.unwrap_or_default();
        let query = target.split_once('?').unwrap_or_default().1;
        let values = |wanted: &'static str| {
            let pairs = url::form_urlencoded::parse(query.as_bytes());
            pairs.filter(move |(name, _)| name == wanted).map(|(_, value)| value.into_owned())
        };
        let only = |name| <[String; 1]>::try_from(Vec::from_iter(values(name))).ok().map(|[it]| it);
        let app = only("job")
            .and_then(|it| format!("application_{}", it.strip_prefix("job_")?).parse().ok());
        let reducer = only("reduce").and_then(|it| it.parse().ok());
        let maps = Vec::from_iter(
            values("map").flat_map(|it| Vec::from_iter(it.split(',').map(str::to_owned))),
        );
        let is_id = |it: &String| {
            !it.is_empty() && it.bytes().all(|c| c.is_ascii_alphanumeric() || c == b'_')
        };
        let (app, reducer) = app
            .zip(reducer)
            .filter(|_| !maps.is_empty() && maps.iter().all(is_id))
            .ok_or(Refusal(400, "it needs one job, one reduce, and the attempts of some maps"))?;
        let signature = header("UrlHash").ok_or(Refusal::NOT_SIGNED)?.to_owned();
        Ok(Self { app, reducer, maps, target: target.to_owned(), signature })
    }

    /// `service_data` is what the job's master gave the node. Returns the proof that this node has it too.
    pub fn verify(&self, mut service_data: &[u8], port: u16) -> Result<String, Refusal> {
        let token = Token::read(&mut service_data).filter(|it| !it.password.is_empty());
        let key =
            Key::new(HMAC_SHA1_FOR_LEGACY_USE_ONLY, &token.ok_or(Refusal::NOT_SIGNED)?.password);
        let signature = BASE64.decode(&self.signature).unwrap_or_default();
        let signed = format!("{port}{}", self.target);
        hmac::verify(&key, signed.as_bytes(), &signature).or(Err(Refusal::NOT_SIGNED))?;
        Ok(BASE64.encode(hmac::sign(&key, self.signature.as_bytes())))
    }
}

/// One reducer's part of one map's `file.out`.
#[derive(Debug, PartialEq, Eq)]
pub struct Part {
    pub start: u64,
    pub bytes: u64,
    /// What goes before those bytes.
    pub header: Vec<u8>,
}

impl Part {
    /// `None` if the record is of no part of a file of that size.
    pub fn of(
        map: &str,
        reducer: u32,
        record: [u8; RECORD_BYTES],
        file_bytes: u64,
    ) -> Option<Self> {
        let numbers = record.as_chunks::<8>().0;
        let [start, unpacked, bytes] = [0, 1, 2].map(|at| u64::from_be_bytes(numbers[at]));
        (start.checked_add(bytes)? <= file_bytes && unpacked < 1 << 63).then_some(())?;
        let mut header = Vec::new();
        write_counted(&mut header, map.as_bytes());
        for number in [bytes, unpacked, reducer.into()] {
            write_count(&mut header, number.try_into().ok()?);
        }
        Some(Self { start, bytes, header })
    }
}

/// What goes before the first part.
pub fn reply_head(proof: &str, parts: &[Part]) -> Vec<u8> {
    let sizes = parts.iter().map(|it| it.bytes.saturating_add(it.header.len() as u64));
    head("200 OK", sizes.fold(0, u64::saturating_add), &format!("ReplyHash: {proof}\r\n"))
        .into_bytes()
}
