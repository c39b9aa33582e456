//! How much of the resource manager's memory one user, and one call, may take.

use std::sync::Arc;

use creel_common::ids::ContainerId;
use creel_common::launch::LaunchSpec;
use creel_common::names::UserName;
use creel_common::problem::{Code, Problem};
use creel_common::resource_request::{ResourceRequest, Terms};
use creel_common::resources::Resource;

use crate::decide::call_memory::CallMemory;
use crate::state::State;
use crate::state::apps::App;
use crate::state::requests::{
    bytes_but_for_files, bytes_of_lists, bytes_of_request, bytes_of_terms,
};

/// A change to one term of a request copies its lists, which the call need not have sent.
const MOST_BYTES_COPIED: usize = 32 << 20;

/// What binds a call, beside the limits on each of its items.
#[derive(Clone, Copy)]
pub enum Limits {
    /// It is a piece of a call that has been allowed as a whole.
    None,
    Quota,
    /// It may also take only so many bytes.
    QuotaAndRoom(usize),
}

/// Adds up what a call would add, item by item, so that it is refused before much has been built.
///
/// One that adds nothing is never refused, so a master that is over its quota can still finish.
pub struct Growth<'a> {
    state: &'a State,
    app: &'a App,
    is_limited: bool,
    memory: Option<CallMemory>,
    bytes: usize,
    copied: usize,
    last_terms: Option<Arc<Terms>>,
}

impl<'a> Growth<'a> {
    pub fn new(state: &'a State, app: &'a App, limits: Limits) -> Self {
        let (is_limited, memory) = match limits {
            Limits::None => (false, None),
            Limits::Quota => (true, None),
            Limits::QuotaAndRoom(room) => (true, Some(CallMemory::new(room))),
        };
        Self { state, app, is_limited, memory, bytes: 0, copied: 0, last_terms: None }
    }

    /// Has `request` share its terms where it can. `known` is what its ID is now, and `sent` is the
    /// size of its ask.
    pub fn add_request(
        &mut self,
        request: &mut ResourceRequest,
        known: Option<&ResourceRequest>,
        sent: usize,
    ) -> Result<(), Problem> {
        let mut more = bytes_of_request(request).saturating_sub(known.map_or(0, bytes_of_request));
        // A new member of a gang is about to get a number, and with it a copy.
        let may_share = request.terms.gang.as_ref().is_none_or(|gang| gang.number.is_some());
        let mut held = known.map(|known| &known.terms).into_iter().chain(&self.last_terms);
        let mut adds_terms = false;
        match held.find(|terms| {
            may_share && (Arc::ptr_eq(terms, &request.terms) || **terms == request.terms)
        }) {
            Some(same) => request.terms = same.clone(),
            None => {
                let footprint = &self.state.requests[self.app.record.id].footprint;
                let freed = known.map(|known| &known.terms).filter(|it| !footprint.is_shared(it));
                adds_terms =
                    freed.is_none_or(|it| bytes_of_lists(it) < bytes_of_lists(&request.terms));
                let freed = freed.map_or(0, |terms| bytes_of_terms(terms));
                more += bytes_of_terms(&request.terms).saturating_sub(freed);
                self.copied += bytes_of_lists(&request.terms).saturating_sub(sent);
                self.last_terms = Some(request.terms.clone());
            }
        }
        if self.is_limited && self.copied > MOST_BYTES_COPIED {
            let detail = format!(
                "this call changes too many requests that have long lists, which would take over {} MiB to copy; change fewer in a call",
                MOST_BYTES_COPIED >> 20
            );
            return Err(Problem::new(Code::LimitExceeded, detail));
        }
        self.add(more)?;
        self.memory.as_mut().map_or(Ok(()), |memory| memory.add(request, known, adds_terms))
    }

    pub fn add_launch(&mut self, id: ContainerId, spec: &LaunchSpec) -> Result<(), Problem> {
        let is_new = self.app.container(id).is_some_and(|container| container.launch.is_none());
        self.add(if is_new { bytes_but_for_files(spec) } else { 0 })
    }

    fn add(&mut self, bytes: usize) -> Result<(), Problem> {
        self.bytes += bytes;
        if bytes == 0 || !self.is_limited {
            return Ok(());
        }
        self.state.check_room_for(&self.app.record.user, self.bytes)
    }
}

impl State {
    pub(crate) fn check_room_for(&self, user: &UserName, bytes: usize) -> Result<(), Problem> {
        let quota = self.settings.max_state_per_user;
        if (self.requests.bytes_of_user(user) + bytes) as u64 <= quota.saturating_mul(1 << 20) {
            return Ok(());
        }
        let detail = format!(
            "with this, the applications, requests and launch specs of {user} would take more than {} of the resource manager's memory (scheduler.max_state_per_user); end some applications, or use fewer request IDs or smaller asks and specs",
            Resource::Memory.show(quota)
        );
        Err(Problem::new(Code::LimitExceeded, detail))
    }
}
