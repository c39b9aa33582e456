//! Refuses a large call whose requests would take far more memory than its size accounts for.

use std::sync::Arc;

use creel_common::names::HostName;
use creel_common::problem::{Code, Problem};
use creel_common::resource_request::{ResourceRequest, Terms};
use foldhash::HashSet;

use crate::state::requests::{
    BYTES_PER_HOST, BYTES_PER_SHAPE, BYTES_PER_TERMS, bytes_of_request, bytes_of_sets,
};

/// Adds up what the scheduler would build. Specs, expressions and lists were built by the decoder.
pub struct CallMemory {
    room: usize,
    bytes: usize,
    hosts: HashSet<HostName>,
    last_terms: Option<Arc<Terms>>,
}

impl CallMemory {
    pub fn new(room: usize) -> Self {
        Self { room, bytes: 0, hosts: HashSet::default(), last_terms: None }
    }

    /// `known` is what its ID is now. It `adds_terms` unless it shares them, or frees as many.
    pub fn add(
        &mut self,
        request: &ResourceRequest,
        known: Option<&ResourceRequest>,
        adds_terms: bool,
    ) -> Result<(), Problem> {
        self.bytes += bytes_of_request(request).saturating_sub(known.map_or(0, bytes_of_request));
        if known.is_none_or(|known| known.nodes != request.nodes) {
            let new = request.nodes.iter().filter(|name| self.hosts.insert((*name).clone()));
            self.bytes += new.count() * BYTES_PER_HOST;
        }
        let terms = &request.terms;
        if adds_terms {
            self.bytes += BYTES_PER_TERMS * (1 + usize::from(terms.gang.is_some()));
            if self.last_terms.replace(terms.clone()).is_none_or(|it| !is_same_shape(&it, terms)) {
                self.bytes += BYTES_PER_SHAPE + bytes_of_sets(terms);
            }
        }
        if self.bytes <= self.room {
            return Ok(());
        }
        let detail = "this call has too many items for its size: with this ask, its requests would take more memory than 8 times its size plus 32 MiB; send fewer asks in a call";
        Err(Problem::new(Code::LimitExceeded, detail))
    }
}

fn is_same_shape(a: &Terms, b: &Terms) -> bool {
    (&a.resources, &a.hardware, &a.partition) == (&b.resources, &b.hardware, &b.partition)
        && a.avoid_nodes == b.avoid_nodes
        && a.required_labels() == b.required_labels()
        && a.required_capabilities() == b.required_capabilities()
}
