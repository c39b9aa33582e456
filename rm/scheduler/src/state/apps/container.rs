//! A container, from its grant until it completes.

use std::sync::Arc;

use creel_common::launch::LaunchSpec;
use creel_common::lifecycle::{CompletionReason, ContainerState};
use creel_common::node::NodeDescription;
use creel_common::resource_request::{ResourceRequest, Terms};
use creel_common::resources::{Assignment, ResourceSeconds, Resources};
use creel_common::time::{Span, Timestamp};

use crate::keys::RequestKey;
use crate::records::{AppRecord, ContainerEvent, EventKind, GrantRecord, StartRecord};
use crate::state::recent::Recent;

/// What has been decided and reported of one container. Its state follows from that.
#[derive(Debug, Clone, PartialEq)]
pub struct Container {
    pub grant: GrantRecord,
    pub request: RequestKey,
    /// Shared with others, since there may be millions.
    size: Arc<Resources>,
    resize: Option<Box<Resize>>,
    /// Its request's at its grant, which plans have relied on.
    asked_limit: Option<Span>,
    pub launch: Option<Arc<LaunchSpec>>,
    pub start: Option<Box<StartRecord>>,
    pub stop: Option<CompletionReason>,
}

/// A container's last change of size. Most have none.
#[derive(Debug, Clone, PartialEq)]
struct Resize {
    assignment: Option<Arc<Assignment>>,
    at: Timestamp,
    held_before: ResourceSeconds,
}

impl Container {
    pub(crate) fn new(
        grant: GrantRecord,
        request: RequestKey,
        terms: &Terms,
        sizes: &mut Recent<Resources>,
    ) -> Self {
        let (size, launch) = (sizes.share_copy(&terms.resources), terms.launch.clone());
        Self {
            grant,
            request,
            size,
            resize: None,
            asked_limit: terms.timeout,
            launch,
            start: None,
            stop: None,
        }
    }

    /// As it is now. It began as its request's.
    pub fn size(&self) -> &Resources {
        &self.size
    }

    pub(crate) fn time_limit(&self) -> Option<Span> {
        self.launch.as_ref().and_then(|spec| spec.timeout).or(self.asked_limit)
    }

    /// Holds `spec` to the limit that it was granted under.
    pub(crate) fn limit(&self, spec: &mut Arc<LaunchSpec>) {
        if let Some(limit) = self.asked_limit.filter(|it| spec.timeout.is_none_or(|own| own > *it))
        {
            Arc::make_mut(spec).timeout = Some(limit);
        }
    }

    /// The cores, devices and ports that it holds now.
    pub fn assignment(&self) -> Option<&Arc<Assignment>> {
        self.resize.as_ref().map_or(&self.grant.assignment, |it| &it.assignment).as_ref()
    }

    /// Since when it has had its size.
    pub(crate) fn sized_at(&self) -> Timestamp {
        self.resize.as_ref().map_or(self.grant.at, |resize| resize.at)
    }

    /// What it held at its earlier sizes, if it had any.
    pub(crate) fn held_before(&self) -> Option<&ResourceSeconds> {
        self.resize.as_ref().map(|resize| &resize.held_before)
    }

    /// Adds all that it has held, up to `now`.
    pub(crate) fn charge_to(&self, held: &mut ResourceSeconds, now: Timestamp) {
        held.add_held(self.size(), now.since(self.sized_at()).millis());
        self.held_before().into_iter().for_each(|before| held.add(before));
    }

    /// What a stored event changes in its container, both as it happens and in recovery.
    pub(crate) fn apply(&mut self, kind: &EventKind) {
        if let EventKind::Resized { resources, assignment, at } = kind {
            let mut held_before = ResourceSeconds::default();
            self.charge_to(&mut held_before, *at);
            let (assignment, at) = (assignment.clone(), self.sized_at().max(*at));
            self.resize = Some(Box::new(Resize { assignment, at, held_before }));
            self.size = Arc::new(resources.clone());
        }
    }

    pub fn state(&self) -> ContainerState {
        match self {
            Self { stop: Some(_), .. } => ContainerState::Stopping,
            Self { start: Some(_), .. } => ContainerState::Running,
            Self { launch: Some(_), .. } => ContainerState::Launching,
            _ => ContainerState::Granted,
        }
    }

    /// It has yet to be numbered.
    pub(crate) fn event(
        &self,
        app: &AppRecord,
        request: &ResourceRequest,
        node: &Arc<NodeDescription>,
        kind: EventKind,
    ) -> ContainerEvent {
        let is_routine = matches!(
            kind,
            EventKind::Granted { .. } | EventKind::Started(_) | EventKind::Completed(_)
        );
        ContainerEvent {
            number: 0,
            container: self.grant.id,
            request_id: request.id.clone(),
            index: self.grant.index,
            node: node.clone(),
            kind,
            // Of its own container, a master hears all but the grant, the start and the end.
            is_hidden: self.request < app.first_request
                && (is_routine || self.grant.id.attempt != app.attempt),
        }
    }

    pub(crate) fn grant_event(
        &self,
        app: &AppRecord,
        request: &ResourceRequest,
        node: &Arc<NodeDescription>,
    ) -> ContainerEvent {
        let GrantRecord { locality, assignment, .. } = &self.grant;
        let kind = EventKind::Granted {
            locality: *locality,
            terms: request.terms.clone(),
            assignment: assignment.clone(),
        };
        let mut event = self.event(app, request, node, kind);
        // A master that launched it before a restore must not take it for a new one.
        event.is_hidden |= self.is_taken_back(app) && request.terms.launch.is_none();
        event
    }

    pub(crate) fn is_taken_back(&self, app: &AppRecord) -> bool {
        let restored = app.restored.as_ref();
        restored.is_some_and(|it| it.forgotten_containers.contains(&self.grant.id.number))
    }
}
