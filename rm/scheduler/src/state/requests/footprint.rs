//! Roughly how much memory requests take. It is what a user's quota counts, and it tells what
//! copying, comparing and storing them will cost.

use std::collections::BTreeMap;
use std::sync::Arc;

use creel_common::constraint::{Constraint, Preference};
use creel_common::launch::LaunchSpec;
use creel_common::resource_request::{Ask, ResourceRequest, Terms};
use foldhash::HashMap;

/// With its record, its mailbox and its place in line.
pub const BYTES_PER_APP: usize = 8 << 10;
const BYTES_PER_ID: usize = 256;
/// With its shape, and that shape's wait list.
const BYTES_PER_TERMS: usize = 1024;
/// With its place in a set or on a wait list.
const BYTES_PER_NAME: usize = 64;
/// Of an expression as it is written, once it is compiled.
const BYTES_PER_CHARACTER: usize = 24;

/// Without its terms, which it may share.
pub fn bytes_of_request(request: &ResourceRequest) -> usize {
    BYTES_PER_ID + request.nodes.len() * BYTES_PER_NAME
}

pub fn bytes_of_terms(terms: &Terms) -> usize {
    let caps = terms.caps.as_ref().map_or(0, |caps| caps.nodes.len() + caps.racks.len());
    let needs = terms.needs_labels.len() + terms.needs_capabilities.len();
    let names = terms.racks.len() + terms.avoid_nodes.len() + needs + caps;
    BYTES_PER_TERMS
        + names * BYTES_PER_NAME
        + bytes_of_expressions(terms.hardware.constraint.as_ref(), &terms.hardware.prefer)
        + terms.launch.as_deref().map_or(0, bytes_of_spec)
}

/// Of its lists, its expressions and its spec.
pub fn bytes_of_ask(ask: &Ask) -> usize {
    fn items<T>(list: &Option<Vec<T>>) -> usize {
        list.as_ref().map_or(0, Vec::len)
    }
    let places = items(&ask.nodes) + items(&ask.racks) + items(&ask.avoid_nodes);
    (places + items(&ask.needs_labels) + items(&ask.needs_capabilities)) * BYTES_PER_NAME
        + bytes_of_expressions(ask.constraint.as_ref(), ask.prefer.as_deref().unwrap_or_default())
        + ask.launch.as_deref().map_or(0, bytes_of_spec)
}

fn bytes_of_expressions(constraint: Option<&Constraint>, prefer: &[Preference]) -> usize {
    let written = prefer.iter().map(Preference::bytes).chain(constraint.map(Constraint::bytes));
    written.sum::<usize>() * BYTES_PER_CHARACTER
}

pub fn bytes_of_spec(spec: &LaunchSpec) -> usize {
    let pairs = |map| BTreeMap::iter(map).flat_map(|(name, value)| [name, value]);
    let files =
        spec.files.iter().flat_map(|it| [&it.path, &it.content, &it.content_base64, &it.url]);
    let mounts = spec.mounts.iter().flat_map(|it| [&it.source, &it.target]);
    let words = spec.command.iter().chain(spec.entrypoint.iter().flatten());
    let texts = words.chain(pairs(&spec.env)).chain(pairs(&spec.discovery));
    texts.chain(files.flatten()).chain(mounts).map(|text| size_of::<String>() + text.len()).sum()
}

pub fn steps_to_copy(request: &ResourceRequest) -> usize {
    bytes_of_terms(&request.terms) / 256
}

/// That of one application's requests. Terms that several share count once.
#[derive(Debug, Clone, Default)]
pub struct Footprint {
    bytes: usize,
    /// How many requests have the terms at each address.
    uses: HashMap<usize, u32>,
}

impl Footprint {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn add(&mut self, request: &ResourceRequest) {
        let uses = self.uses.entry(Arc::as_ptr(&request.terms).addr()).or_default();
        *uses += 1;
        self.bytes += bytes_of_request(request);
        if *uses == 1 {
            self.bytes += bytes_of_terms(&request.terms);
        }
    }

    pub fn remove(&mut self, request: &ResourceRequest) {
        let address = Arc::as_ptr(&request.terms).addr();
        self.bytes -= bytes_of_request(request);
        match self.uses.get_mut(&address) {
            Some(uses) if *uses > 1 => *uses -= 1,
            _ => {
                self.uses.remove(&address);
                self.bytes -= bytes_of_terms(&request.terms);
            }
        }
    }
}
