//! Puts a container together from the records about it.

use std::mem::take;

use creel_common::ids::AppId;
use creel_common::lifecycle::ContainerState;
use creel_common::resource_request::ResourceRequest;
use foldhash::HashMap;

use super::container::Container;
use crate::keys::ContainerKey;
use crate::records::{
    AppEventRecord, CompletionRecord, EventBody, EventKind, Journal, RecoveryError, RequestRecord,
};
use crate::state::recent::Recent;

/// A container with all that the records say of it.
#[derive(Debug, Clone)]
pub struct ContainerHistory {
    pub container: Container,
    /// Its request as it was defined at the grant.
    pub request: ResourceRequest,
    pub completion: Option<Box<CompletionRecord>>,
    /// Its events other than its grant, start and completion, in order and with their numbers.
    pub events: Vec<(u64, EventKind)>,
}

impl ContainerHistory {
    pub fn state(&self) -> ContainerState {
        if self.completion.is_some() { ContainerState::Completed } else { self.container.state() }
    }
}

impl Journal {
    /// Joins each grant to its request and to what happened after, in order of key. It takes those records.
    pub fn take_container_histories(&mut self) -> Result<Vec<ContainerHistory>, RecoveryError> {
        let revisions: HashMap<(AppId, u64), &RequestRecord> =
            self.requests.iter().map(|record| ((record.app, record.revision), record)).collect();
        let mut grants = take(&mut self.grants);
        grants.append(&mut self.late_grants);
        grants.sort_by_key(|grant| ContainerKey::from(grant.id));
        let keys: Vec<ContainerKey> = grants.iter().map(|grant| grant.id.into()).collect();
        let (mut histories, mut sizes) = (Vec::with_capacity(grants.len()), Recent::default());
        for grant in grants {
            let record = revisions.get(&(grant.id.app, grant.revision));
            let Some((key, request)) =
                record.and_then(|record| Some((record.key, record.defined_request()?)))
            else {
                return Err(RecoveryError(format!("the request of {} is missing", grant.id)));
            };
            let container = Container::new(grant, key, &request.terms, &mut sizes);
            histories.push(ContainerHistory {
                container,
                request,
                completion: None,
                events: Vec::new(),
            });
        }
        let place = |key: ContainerKey| keys.binary_search(&key);
        for launch in take(&mut self.launches) {
            let Ok(at) = place(launch.container) else { continue };
            histories[at].container.launch = Some(launch.spec);
        }
        for start in take(&mut self.starts) {
            let Ok(at) = place(start.container) else { continue };
            histories[at].container.start = Some(Box::new(start));
        }
        for stop in take(&mut self.stops) {
            let Ok(at) = place(stop.container) else { continue };
            histories[at].container.stop = Some(stop.reason);
        }
        self.app_events.sort_by_key(|record| (record.app, record.number));
        for AppEventRecord { app, number, body } in &self.app_events {
            let EventBody::Container(container, kind) = body else { continue };
            let Ok(at) = place(ContainerKey { app: *app, number: *container }) else { continue };
            histories[at].container.apply(kind);
            histories[at].events.push((*number, kind.clone()));
        }
        for mut completion in take(&mut self.completions) {
            let Ok(at) = place(completion.container) else { continue };
            let start = &mut histories[at].container.start;
            *start = completion.start.take().or(start.take());
            histories[at].completion = Some(completion.into());
        }
        Ok(histories)
    }
}
