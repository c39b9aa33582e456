//! What the queues have to do with a wait, with the figures and the setting responsible.

use std::collections::BTreeSet;

use creel_common::lifecycle::{WaitReason, Warning};
use creel_common::names::UserName;
use creel_common::resources::{Quota, Resources};

use super::Cause;
use crate::decide::order::{MAX_UNACKNOWLEDGED_EVENTS, Pause};
use crate::decide::placement::Placer;
use crate::keys::{QueueKey, SHOWN, listed, queue_field};
use crate::state::State;
use crate::state::apps::App;
use crate::state::containers::HeldContainer;
use crate::state::queues::{Cap, CapKind, QueueBlock, QueueTree, Requester};

/// Of the containers in a request's way. With more, one of the rest is taken to be borrowed.
const COMPETITORS_TO_CHECK: usize = 256;

impl QueueBlock<'_> {
    pub fn cause(&self, queues: &QueueTree) -> Cause {
        let path = &queues[self.queue()].path;
        match self {
            Self::Partition { queue, partition } => Cause::new(
                WaitReason::PartitionAccess,
                format!("queue {path} may not use partition {partition}"),
            )
            .citing(queues.origin(*queue, "partitions", |settings| &settings.partitions)),
            Self::Container { resource, most, asked, .. } => {
                let detail = format!(
                    "a container in queue {path} may have {resource} {} at most, and this asks for {}",
                    resource.show(*most),
                    resource.show(*asked)
                );
                Cause::new(WaitReason::MaxContainer, detail)
                    .citing(queue_field(path, "max_container"))
            }
            Self::Cap { cap, who, resource, most, asked } => {
                let (reason, holder, setting, quota) = describe(cap, who, queues);
                let [most, asked, used, reserved] = [
                    *most,
                    *asked,
                    cap.balance.allocated.get(resource),
                    cap.balance.reserved.get(resource),
                ]
                .map(|amount| resource.show(amount));
                let percentage = quota
                    .filter(|quota| quota.fraction().is_some())
                    .map(|quota| format!(", or {quota}"))
                    .unwrap_or_default();
                let has_reserved = cap.balance.reserved.get(resource) > 0;
                let reserved = if has_reserved {
                    format!(", {reserved} is reserved for requests that have waited long")
                } else {
                    String::new()
                };
                let detail = match self.is_lasting() {
                    true => format!(
                        "it needs {resource} {asked} at once, and the limit for {holder} is {most}{percentage}"
                    ),
                    false => format!(
                        "the limit for {holder} is {resource} {most}{percentage}; {used} is in use{reserved}, and this needs {asked} more"
                    ),
                };
                Cause::new(reason, detail).citing(setting)
            }
        }
    }
}

/// A cap's reason, whom it binds, its setting, and that setting's value.
pub(super) fn describe(
    cap: &Cap<'_>,
    who: &Requester<'_>,
    queues: &QueueTree,
) -> (WaitReason, String, String, Option<Quota>) {
    let queue = &queues[cap.queue];
    let (path, settings, Requester { user, partition, .. }) = (&queue.path, &queue.settings, who);
    match cap.kind {
        CapKind::Total => {
            (WaitReason::QueueMax, format!("queue {path}"), queue_field(path, "max"), None)
        }
        CapKind::Partition => {
            let holder = if partition.is_default() {
                format!("queue {path}")
            } else {
                format!("queue {path} in partition {partition}")
            };
            let setting = queue.share_field(partition, "max", |share| share.max.is_some());
            (WaitReason::QueueMax, holder, setting, settings.share_in(partition).max)
        }
        CapKind::User => {
            let (setting, quota) = match settings.max_for_user.get(user) {
                Some(own) => ("max_for_user", Some(own)),
                None => ("max_per_user", settings.max_per_user.as_ref()),
            };
            let holder = format!("{user} in queue {path}");
            (WaitReason::UserMax, holder, queue_field(path, setting), quota.cloned())
        }
        CapKind::Masters => {
            let setting =
                queues.origin(cap.queue, "max_am_share", |settings| &settings.max_am_share);
            let holder = format!("masters in queue {path}");
            (WaitReason::MaxAmShare, holder, setting, Some(settings.am_share()))
        }
    }
}

fn is_shortage(reason: WaitReason) -> bool {
    matches!(reason, WaitReason::Busy | WaitReason::GangBusy | WaitReason::StrictLocality)
}

impl State {
    pub(crate) fn pause_cause(&self, app: &App) -> Option<Cause> {
        let record = &app.record;
        match self.pause(app)? {
            Pause::QueueStopped => self.queues[app.queue].state.map(|(_, origin)| {
                let path = &self.queues[origin].path;
                Cause::new(
                    WaitReason::QueueStopped,
                    format!("queue {path} is stopped, and grants nothing"),
                )
                .citing(queue_field(path, "state"))
            }),
            Pause::Queued if !record.after.is_empty() => {
                let detail = format!("it is to start after {}", listed(record.after.iter(), SHOWN));
                Some(Cause::new(WaitReason::After, detail).set_by("after"))
            }
            Pause::Queued => self
                .queues
                .running_limit(app.queue, &record.user)
                .map(|limit| self.running_limit_cause(limit, &record.user)),
            Pause::WindingDown => None,
            Pause::Unacknowledged => {
                let detail = format!(
                    "{} events are unacknowledged, and grants pause at {MAX_UNACKNOWLEDGED_EVENTS}; send `ack`",
                    app.unacknowledged()
                );
                Some(Cause::new(WaitReason::UnacknowledgedEvents, detail).set_by("ack"))
            }
        }
    }

    /// Adds to a shortage of room the past use that counts most against it, if any does.
    pub(super) fn with_past_use(&self, cause: Cause, who: Requester<'_>) -> Cause {
        const LEAST_TOLD: f64 = 0.005;
        let own = (None, self.queues[who.queue].past_shares.of(who.user));
        let queues = self.queues.lineage(who.queue).map(|key| &self.queues[key]);
        let shares = queues.map(|it| (Some(&it.path), it.past_shares.own)).chain([own]);
        let largest = shares.max_by(|a, b| a.1.total_cmp(&b.1));
        let Some((queue, share)) =
            largest.filter(|it| it.1 >= LEAST_TOLD && is_shortage(cause.reason))
        else {
            return cause;
        };
        let whose = queue.map_or_else(|| who.user.to_string(), |path| format!("queue {path}"));
        let detail = format!(
            "{}; {whose} has held {:.0}% of the cluster lately, so those who have held less go first (usage_half_life)",
            cause.detail,
            100.0 * share
        );
        Cause { detail, ..cause }
    }

    /// Adds to a shortage of room what the queue's guarantee has to do with it, if it has one.
    pub(super) fn with_guarantee(
        &self,
        cause: Cause,
        (who, placer): (Requester<'_>, &Placer<'_>),
        need: &Resources,
        is_dry_run: bool,
    ) -> Cause {
        let (queues, partition) = (&self.queues, who.partition);
        let held = |key: QueueKey| &queues[key].accounts.in_partition(partition).allocated;
        let promising = || {
            queues.lineage(who.queue).filter(|key| {
                *key != QueueTree::ROOT
                    && !queues.guarantee(*key, partition).promised.amounts().is_zero()
            })
        };
        let covering =
            promising().find(|key| queues.guarantee(*key, partition).covers(held(*key), need));
        let Some(key) = covering.or(promising().next()).filter(|_| is_shortage(cause.reason))
        else {
            return cause;
        };
        let (path, own_setting) = (
            &queues[key].path,
            queues[key].share_field(partition, "guaranteed", |share| share.guaranteed.is_some()),
        );
        // No setting of preemption helps, unless another queue has borrowed room that this could use.
        let competitors = Vec::from_iter(self.competitors(placer).take(COMPETITORS_TO_CHECK));
        let is_borrowed = |competitor: &&HeldContainer<'_>| {
            let (queue, size) = (competitor.app.queue, competitor.size());
            queue != who.queue
                && !queues.guarantee(queue, partition).covers(&held(queue).minus(size), size)
        };
        let is_exempt = |queue: &QueueKey| queues[*queue].settings.preemptible == Some(false);
        let borrowers =
            || competitors.iter().filter(is_borrowed).map(|competitor| competitor.app.queue);
        let could_take =
            competitors.len() == COMPETITORS_TO_CHECK || !borrowers().all(|it| is_exempt(&it));
        let may_preempt = queues[who.queue].settings.preempt != Some(false);
        let (clause, setting) = match queues.guarantee(key, partition).exceeded_by(held(key), need)
        {
            Some((resource, most)) => (
                format!(
                    "it preempts nothing, since it would take queue {path} past the {resource} {} that its guarantee covers",
                    resource.show(most)
                ),
                Some(own_setting).filter(|_| could_take && may_preempt),
            ),
            None if covering.is_none() => return cause,
            None if !may_preempt => (
                format!("queue {path} is below its guarantee, but does not preempt"),
                could_take.then(|| queues.origin(who.queue, "preempt", |it| &it.preempt)),
            ),
            None if is_dry_run && could_take => (
                format!(
                    "queue {path} is below its guarantee, so it would preempt what others have borrowed"
                ),
                None,
            ),
            None => match borrowers().find(is_exempt) {
                Some(other) => (
                    format!(
                        "queue {path} is below its guarantee, but queue {} is never preempted",
                        queues[other].path
                    ),
                    Some(queues.origin(other, "preemptible", |settings| &settings.preemptible)),
                ),
                None => (
                    format!(
                        "queue {path} is below its guarantee, but preempting what others have borrowed would not make room"
                    ),
                    None,
                ),
            },
        };
        let cause = Cause { detail: format!("{}; {clause}", cause.detail), ..cause };
        setting.into_iter().fold(cause, Cause::citing)
    }

    pub(crate) fn running_limit_cause(
        &self,
        (queue, most, is_users): (QueueKey, u32, bool),
        user: &UserName,
    ) -> Cause {
        let (path, accounts) = (&self.queues[queue].path, &self.queues[queue].accounts);
        let (running, whose, setting) = match is_users {
            true => (
                accounts.running_by_user.get(user).copied().unwrap_or(0),
                format!(" of {user}'s"),
                "max_running_apps_per_user",
            ),
            false => (accounts.running, String::new(), "max_running_apps"),
        };
        let noun = if running == 1 { "application" } else { "applications" };
        let (place, field) = match path.is_empty() {
            true => ("the cluster".to_owned(), format!("scheduler.{setting}")),
            false => (format!("queue {path}"), queue_field(path, setting)),
        };
        let detail = format!("{place} is running {running} {noun}{whose}, and its limit is {most}");
        Cause::new(WaitReason::MaxRunningApps, detail).citing(field)
    }

    /// A warning for an active application whose queue has been removed or split.
    pub(crate) fn orphan_warning(&self, app: &App) -> Option<Warning> {
        let (id, queue) = (app.record.id, &self.queues[app.queue]);
        let (code, what) = match (queue.is_configured, queue.is_parent) {
            _ if app.record.state.has_ended() => return None,
            (false, _) => ("queue_removed", "is no longer configured"),
            (true, true) => ("queue_split", "now has children"),
            (true, false) => return None,
        };
        let path = &queue.path;
        let detail = format!(
            "{id} is in queue {path}, which {what}; it goes on there until it ends or is moved"
        );
        Some(Warning::new(code, detail))
    }

    /// What an admin should hear on a start or a reload, beyond what checking the file says.
    pub fn configuration_warnings(&self) -> Vec<Warning> {
        let stranded =
            self.app_ids().into_iter().filter_map(|id| self.orphan_warning(&self.apps[&id]));
        let queues = self.queues.keys().filter(|_| self.nodes.running() > 0);
        let scaled = queues.flat_map(|key| self.queues[key].entitlements.warnings.clone());
        let mut warnings: Vec<Warning> = stranded.chain(scaled).collect();
        let mut seen = BTreeSet::new();
        warnings.retain(|warning| seen.insert(warning.detail.clone()));
        warnings
    }
}
