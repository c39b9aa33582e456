//! How much of the resource manager's memory one user's applications and requests may take.

use std::sync::Arc;

use creel_common::ids::AppId;
use creel_common::names::UserName;
use creel_common::problem::{Code, Problem};
use creel_common::resource_request::ResourceRequest;
use creel_common::resources::Resource;

use crate::records::Allocation;
use crate::state::State;
use crate::state::requests::{bytes_but_for_files, bytes_of_request, bytes_of_terms};

impl State {
    /// A call that adds nothing is never refused, so a master over its quota can still finish.
    pub(crate) fn check_quota(
        &self,
        app: AppId,
        asks: &[ResourceRequest],
        call: &Allocation,
    ) -> Result<(), Problem> {
        let (requests, mut last) = (&self.requests[app], None);
        let mut more: usize = call.launch.iter().map(|(_, spec)| bytes_but_for_files(spec)).sum();
        for request in asks {
            let known = requests.get(&request.id).map(|known| &known.request);
            more += bytes_of_request(request).saturating_sub(known.map_or(0, bytes_of_request));
            if !last.replace(&request.terms).is_some_and(|it| Arc::ptr_eq(it, &request.terms)) {
                let before = known.map_or(0, |known| bytes_of_terms(&known.terms));
                more += bytes_of_terms(&request.terms).saturating_sub(before);
            }
        }
        self.check_room_for(&self.apps[&app].record.user, more)
    }

    pub(crate) fn check_room_for(&self, user: &UserName, bytes: usize) -> Result<(), Problem> {
        let quota = self.settings.max_state_per_user;
        if bytes == 0
            || (self.requests.bytes_of_user(user) + bytes) as u64 <= quota.saturating_mul(1 << 20)
        {
            return Ok(());
        }
        let detail = format!(
            "with this, the applications, requests and launch specs of {user} would take more than {} of the resource manager's memory (scheduler.max_state_per_user); end some applications, or use fewer request IDs or smaller asks and specs",
            Resource::Memory.show(quota)
        );
        Err(Problem::new(Code::LimitExceeded, detail))
    }
}
