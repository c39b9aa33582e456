//! Says why a request waits, by asking placement the questions that a grant would.

use creel_common::lifecycle::{WaitReason, Warning};
use creel_common::names::HostName;
use creel_common::resource_request::LocalityLevel;
use creel_common::resources::{Resource, Resources};
use creel_common::text::nearest;
use creel_common::time::Timestamp;

use crate::apps::App;
use crate::nodes::{Nodes, Resolution};
use crate::placement::{Placer, Stage};
use crate::requests::{PendingRequest, Shape};
use crate::{MAX_UNACKNOWLEDGED_EVENTS, Scheduler, Wait};

const NO_NODES: &str = "the cluster has no running nodes; nothing can start until one joins";

impl Scheduler {
    /// `None` for a request with nothing outstanding.
    pub(crate) fn explain(
        &self,
        app: &App,
        entry: &PendingRequest,
        now: Timestamp,
    ) -> Option<Wait> {
        let placer = self.placer(app, entry)?;
        let widens_at = placer.reach(now).widens_at;
        let (reason, detail) = placer.obstacle().unwrap_or_else(|| match placer.plan(now) {
            Err(_) => placer.shortage(now),
            Ok(_) => self.delay(app, entry),
        });
        Some(Wait { reason, detail, since: placer.waiting.since, widens_at })
    }

    /// Why a request that has room has not been granted it.
    fn delay(&self, app: &App, entry: &PendingRequest) -> (WaitReason, String) {
        if app.unacknowledged() >= MAX_UNACKNOWLEDGED_EVENTS {
            let detail = format!(
                "{} events are unacknowledged, and grants pause at {MAX_UNACKNOWLEDGED_EVENTS}; send `ack`",
                app.unacknowledged()
            );
            (WaitReason::UnacknowledgedEvents, detail)
        } else if let Some(urgent) = self.requests[app.record.id].holding_back(entry.urgency()) {
            let detail = format!(
                "the more urgent request {} is waiting out its locality_wait",
                urgent.request.id
            );
            (WaitReason::HeldBack, detail)
        } else {
            (WaitReason::Scheduling, "there is room, and its turn is about to come".to_owned())
        }
    }

    /// What an active application's owner should know about the cluster.
    pub(crate) fn cluster_warnings(&self) -> Vec<Warning> {
        let is_empty = self.nodes.running() == 0;
        is_empty.then(|| Warning::new(WaitReason::NoNodes.as_str(), NO_NODES)).into_iter().collect()
    }
}

impl Placer<'_> {
    /// What the master should hear about an ask: names that match nothing, and lasting obstacles.
    pub fn warnings(&self) -> Vec<Warning> {
        let absent_racks =
            self.request.terms.racks.iter().filter(|rack| self.nodes.running_in(rack) == 0);
        let absent_racks = absent_racks
            .map(|rack| Warning::new("unknown_rack", format!("rack {rack} has no running node")));
        let absent_nodes =
            self.request.nodes.iter().filter_map(|name| name_warning(self.nodes, name));
        let obstacle =
            self.obstacle().map(|(reason, detail)| Warning::new(reason.as_str(), detail));
        let warnings =
            obstacle.into_iter().chain(self.idle_field()).chain(absent_nodes).chain(absent_racks);
        warnings.map(|warning| warning.about(&self.request.id)).collect()
    }

    /// A field that does nothing here, which is probably not what was meant.
    fn idle_field(&self) -> Option<Warning> {
        let terms = &self.request.terms;
        let detail = match (terms.relax_locality, self.request.has_locality()) {
            (false, false) => {
                "relax_locality is false, but no nodes or racks are named, so it may land anywhere"
            }
            (false, true) if terms.relax_to != LocalityLevel::Any => {
                "relax_to does nothing while relax_locality is false"
            }
            _ => return None,
        };
        Some(Warning::new("no_effect", detail))
    }

    /// Why no present node could ever serve the request, if that is so.
    fn obstacle(&self) -> Option<(WaitReason, String)> {
        let shape = &self.waiting.shape;
        if self.any_node_passes(shape, Stage::Exclusions) {
            return None;
        }
        if self.nodes.running() == 0 {
            return Some((WaitReason::NoNodes, NO_NODES.to_owned()));
        }
        let among = match self.final_level() {
            LocalityLevel::Any => "no node".to_owned(),
            _ => format!("no node that it may use ({})", self.places()),
        };
        let labels_alone = Shape { labels: shape.labels.clone(), ..Shape::default() };
        let with_size = Shape { resources: shape.resources.clone(), ..labels_alone.clone() };
        let (reason, cause) = if !self.any_node_passes(&Shape::default(), Stage::Shape) {
            (WaitReason::UnknownNode, format!("{among} is running"))
        } else if !self.any_node_passes(&labels_alone, Stage::Shape) {
            let noun = if shape.labels.len() == 1 { "label" } else { "labels" };
            (
                WaitReason::MissingLabel,
                format!("{among} has the {noun} {}", listed(shape.labels.iter())),
            )
        } else if !self.any_node_passes(&with_size, Stage::Shape) {
            let hint = excess(self.nodes, &shape.resources).unwrap_or_default();
            (
                WaitReason::FitsNoNode,
                format!("{among} is large enough for {}{hint}", shape.resources),
            )
        } else {
            (
                WaitReason::Excluded,
                "every node that could hold it is in the blacklist or in avoid_nodes".to_owned(),
            )
        };
        Some((reason, format!("{cause}; it waits until a suitable node joins")))
    }

    /// Why a request that some node could hold has no room now.
    fn shortage(&self, now: Timestamp) -> (WaitReason, String) {
        let (shape, terms) = (&self.waiting.shape, &self.request.terms);
        for (stage, reason, most, unit) in [
            (Stage::MaxPerNode, WaitReason::MaxPerNode, terms.max_per_node, "node"),
            (Stage::MaxPerRack, WaitReason::MaxPerRack, terms.max_per_rack, "rack"),
        ] {
            if let Some(most) = most.filter(|_| !self.any_node_passes(shape, stage)) {
                return (
                    reason,
                    format!(
                        "{reason} is {most}, and every {unit} that could hold it has that many already"
                    ),
                );
            }
        }
        let size = &shape.resources;
        match (self.reach(now).widens_at, self.final_level()) {
            (Some(time), _) => {
                let left = time.since(now);
                (
                    WaitReason::LocalityWait,
                    format!(
                        "there is no room for {size} at or near {}; it widens in {left}",
                        self.places()
                    ),
                )
            }
            (None, LocalityLevel::Any) => {
                (WaitReason::Busy, format!("no node that it may use has {size} free"))
            }
            (None, _) => {
                let limit = if terms.relax_locality {
                    "relax_to is rack"
                } else {
                    "relax_locality is false"
                };
                (
                    WaitReason::StrictLocality,
                    format!("there is no room for {size} on {}, and {limit}", self.places()),
                )
            }
        }
    }

    fn places(&self) -> String {
        let nodes = self.request.nodes.iter().map(HostName::as_str);
        listed(nodes.chain(self.request.terms.racks.iter().map(|rack| rack.as_str())))
    }
}

/// A warning if `name` does not mean one running node.
pub fn name_warning(nodes: &Nodes, name: &HostName) -> Option<Warning> {
    match nodes.directory.resolve(name) {
        Resolution::One(key) if nodes[key].is_running() => None,
        Resolution::One(_) => Some(Warning::new("lost_node", format!("node {name} is lost"))),
        Resolution::Unknown => Some(Warning::new(
            "unknown_name",
            format!("the name {name} is unknown: it matches no node"),
        )),
        Resolution::Ambiguous(keys) => {
            let candidates = listed(keys.iter().map(|key| nodes[*key].name()));
            Some(Warning::new(
                "ambiguous_name",
                format!("the name {name} is ambiguous: it could be {candidates}; give it in full"),
            ))
        }
    }
}

/// Names a resource of which `need` has more than any node at all.
fn excess(nodes: &Nodes, need: &Resources) -> Option<String> {
    let built_in = [Resource::Cpu, Resource::Memory, Resource::Gpu, Resource::Ports];
    if let Some((resource, most)) =
        built_in.iter().zip(nodes.largest()).find(|(resource, most)| need.get(resource) > *most)
    {
        return Some(format!(" (the most {resource} on any node is {})", resource.show(most)));
    }
    let (absent, _) = need.iter().find(|(resource, _)| nodes.capacity().get(resource) == 0)?;
    let offered = built_in
        .iter()
        .map(Resource::name)
        .chain(nodes.capacity().custom_names().map(|name| &**name));
    Some(match nearest(absent.name(), offered) {
        Some(name) => format!(" (no node offers {absent}; did you mean `{name}`?)"),
        None => format!(" (no node offers {absent})"),
    })
}

/// The first few of a list that may be very long.
fn listed(mut items: impl Iterator<Item = impl ToString>) -> String {
    const SHOWN: usize = 5;
    let shown: Vec<String> = items.by_ref().take(SHOWN).map(|item| item.to_string()).collect();
    match items.count() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}
