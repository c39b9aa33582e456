//! Decodes a caller's message within the memory that its size allows.

use creel_common::problem::Problem;
use creel_common::server::Allowance;
use prost::bytes::Buf;
use prost::{DecodeError, Message};

/// Near the end, prost reads a number byte by byte, and would panic if those went missing.
const LAST_BYTES: usize = 16;

/// Input that ends early once the allowance is spent.
struct Rationed<'a> {
    rest: &'a [u8],
    allowance: Allowance,
    was_cut: bool,
}

impl Buf for Rationed<'_> {
    fn remaining(&self) -> usize {
        self.rest.len()
    }

    fn chunk(&self) -> &[u8] {
        self.rest
    }

    fn advance(&mut self, bytes: usize) {
        self.rest.advance(bytes);
        if self.rest.len() > LAST_BYTES && self.allowance.is_spent() {
            (self.rest, self.was_cut) = (&[], true);
        }
    }
}

/// The message after its length. The outer error says that it would take too much memory.
pub fn within_allowance<T: Message + Default>(
    bytes: &[u8],
) -> Result<Result<T, DecodeError>, Problem> {
    let allowance = Allowance::for_call_of(bytes.len());
    let mut input = Rationed { rest: bytes, allowance, was_cut: false };
    let decoded = T::decode_length_delimited(&mut input);
    if input.was_cut { Err(input.allowance.refusal()) } else { Ok(decoded) }
}
