//! What applications have held and been granted, and the totals that outlast them.
//!
//! A container is charged its size from its grant to its completion. Nothing is stored for that
//! but a tally in each checkpoint, since the records after it have the rest.

use std::collections::BTreeMap;

use creel_common::lifecycle::{AppState, CompletionReason};
use creel_common::names::UserName;
use creel_common::resource_request::{LocalityCounts, LocalityLevel};
use creel_common::resources::{ResourceSeconds, Resources};
use creel_common::time::{Span, Timestamp};

use crate::apps::{App, Container};
use crate::{AppRecord, Scheduler};

/// One application's.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Tally {
    pub held: ResourceSeconds,
    pub grants: LocalityCounts,
    pub preempted: Preempted,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Preempted {
    pub tasks: u64,
    pub masters: u64,
    pub resources: Resources,
    pub held: ResourceSeconds,
}

/// One user in one queue. The queue is empty for submissions to one that does not exist.
pub type Account = (UserName, String);

/// The applications of an account, and what they have held there.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Totals {
    pub active: u64,
    pub finished: u64,
    pub failed: u64,
    /// Of those that failed, the ones whose masters said so.
    pub gave_up: u64,
    pub killed: u64,
    pub held: ResourceSeconds,
}

impl Totals {
    pub fn apps(&self) -> u64 {
        self.active + self.finished + self.failed + self.killed
    }

    pub fn add(&mut self, other: &Self) {
        self.active += other.active;
        self.finished += other.finished;
        self.failed += other.failed;
        self.gave_up += other.gave_up;
        self.killed += other.killed;
        self.held.add(&other.held);
    }
}

/// What this scheduler has done since it started. None of it is stored.
#[derive(Debug, Clone, Default)]
pub struct Counters {
    pub grants: LocalityCounts,
    pub completions: BTreeMap<CompletionReason, u64>,
    /// Grants by how long their requests had waited: up to each of [`Self::WAITS_MS`], and longer.
    pub waits: [u64; Self::WAITS_MS.len() + 1],
    pub waited_ms: u64,
}

impl Counters {
    pub const WAITS_MS: [u64; 11] =
        [1, 10, 100, 500, 1000, 5000, 15_000, 60_000, 300_000, 1_800_000, 7_200_000];

    pub(crate) fn count_grant(&mut self, locality: LocalityLevel, waited: Span) {
        self.grants.count(locality);
        self.waits[Self::WAITS_MS.partition_point(|most| *most < waited.millis())] += 1;
        self.waited_ms = self.waited_ms.saturating_add(waited.millis());
    }
}

impl App {
    /// Adds a container that has completed to the tally.
    pub(crate) fn charge(
        &mut self,
        container: &Container,
        size: &Resources,
        reason: CompletionReason,
        at: Timestamp,
    ) {
        let millis = at.since(container.grant.at).millis();
        self.tally.held.add_held(size, millis);
        if reason == CompletionReason::Preempted {
            let is_master = self.is_master_request(container.request);
            let Preempted { tasks, masters, resources, held } = &mut self.tally.preempted;
            *(if is_master { masters } else { tasks }) += 1;
            resources.add(size);
            held.add_held(size, millis);
        }
    }

    /// With the live containers, up to `now`.
    pub(crate) fn tally_at(&self, now: Timestamp) -> Tally {
        let (mut tally, mut live) = (self.tally.clone(), ResourceSeconds::default());
        live.add_held(&self.allocated, now.0);
        live.subtract(&self.grant_times);
        tally.held.add(&live);
        tally
    }

    /// Closes its account with the queue that it is about to leave.
    pub(crate) fn settle_with_queue(&mut self, now: Timestamp) {
        let here = self.record.held_in_its_queue(&self.tally_at(now));
        self.record.earlier_queues.entry(self.record.queue.clone()).or_default().add(&here);
    }
}

impl AppRecord {
    /// Since it last came there.
    fn held_in_its_queue(&self, tally: &Tally) -> ResourceSeconds {
        let mut held = tally.held.clone();
        self.earlier_queues.values().for_each(|earlier| held.subtract(earlier));
        held
    }

    /// What it adds to each account. It counts as an application only in its last queue.
    pub(crate) fn entries(&self, tally: &Tally) -> Vec<(Account, Totals)> {
        let is = |state| u64::from(self.state == state);
        let own = Totals {
            active: (!self.state.has_ended()).into(),
            finished: is(AppState::Finished),
            failed: is(AppState::Failed),
            gave_up: is(AppState::Failed) * u64::from(self.final_status.is_some()),
            killed: is(AppState::Killed),
            held: self.held_in_its_queue(tally),
        };
        let queue = if self.has_unknown_queue { String::new() } else { self.queue.clone() };
        let earlier = self.earlier_queues.clone().into_iter();
        let earlier = earlier.map(|(queue, held)| (queue, Totals { held, ..Totals::default() }));
        let entries = earlier.chain([(queue, own)]);
        entries.map(|(queue, totals)| ((self.user.clone(), queue), totals)).collect()
    }
}

impl Scheduler {
    /// Stores an application's last record, and adds it to the totals.
    pub(crate) fn close_books(&mut self, record: AppRecord) {
        for (account, more) in record.entries(&record.tally) {
            let totals = self.totals.entry(account.clone()).or_default();
            totals.add(&more);
            self.output.journal.totals.insert(account, totals.clone());
        }
        self.output.journal.apps.insert(record.id, AppRecord { settled: true, ..record });
    }

    /// Of every application that there has ever been, up to `now`.
    pub fn totals(&self, now: Timestamp) -> BTreeMap<Account, Totals> {
        let mut totals = self.totals.clone();
        let live = self.apps.values().flat_map(|app| app.record.entries(&app.tally_at(now)));
        live.for_each(|(account, more)| totals.entry(account).or_default().add(&more));
        totals
    }

    pub fn counters(&self) -> &Counters {
        &self.counters
    }
}
