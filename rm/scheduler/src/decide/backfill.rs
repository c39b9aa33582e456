//! Who may use room that is reserved but idle: work that is expected to end before it is needed.

use creel_common::names::UserName;
use creel_common::resources::Resources;
use creel_common::sharing::QueueOrder;
use creel_common::time::Timestamp;

use crate::decide::placement::{Basis, Plans};
use crate::keys::RequestRef;
use crate::keys::work::charge;
use crate::records::Forecast;
use crate::state::State;
use crate::state::apps::App;
use crate::state::nodes::{Node, Reserved};
use crate::state::queues::{Cap, QueueBlock, Requester};
use crate::state::reservations::Reservation;

/// A request's wish to use reserved room, and when it would give it back.
#[derive(Clone, Copy)]
pub struct Loan<'a> {
    pub user: &'a UserName,
    /// `None` in a dry run.
    pub taker: Option<RequestRef>,
    pub end: Forecast,
    pub now: Timestamp,
}

impl State {
    /// `None` if nobody could lend, or for a master that may not yet borrow.
    pub(crate) fn loan<'a>(
        &self,
        app: &'a App,
        taker: RequestRef,
        now: Timestamp,
    ) -> Option<Loan<'a>> {
        if !self.reservations.has_promises() {
            return None;
        }
        let end = match self.master_borrows_from(taker) {
            None => self.end_if_granted(app, taker.request, now),
            Some(from) if now < from => return None,
            Some(_) => Forecast { at: now + self.settings.reserve_for, is_guess: true },
        };
        Some(Loan { user: &app.record.user, taker: Some(taker), end, now })
    }

    /// `None` for a task. A master stays for as long as its tasks take, so it first waits for other
    /// room. It borrows in the end, or one reservation could keep every new application out.
    pub(crate) fn master_borrows_from(&self, taker: RequestRef) -> Option<Timestamp> {
        let waiting = self.requests[taker].waiting.as_ref()?;
        let is_master = self.apps[&taker.app].is_master_request(taker.request);
        is_master.then(|| waiting.since + self.settings.reserve_for)
    }

    /// Whether what `holder` has reserved is open to `loan`.
    pub(crate) fn lends(&self, holder: RequestRef, loan: &Loan<'_>) -> bool {
        charge(1);
        let promise = self.reservations.get(holder).and_then(Reservation::promise);
        let is_doubted =
            || self.reservations.doubt(holder, loan.user).is_some_and(|it| it.contains(&loan.now));
        promise.is_some_and(|promise| loan.end.at <= promise.start.at) && !is_doubted()
    }

    pub(crate) fn lenders<'a>(
        &'a self,
        loan: Loan<'a>,
    ) -> impl Iterator<Item = &'a Reservation> + use<'a> {
        let open = self.reservations.iter().filter(move |(holder, _)| self.lends(*holder, &loan));
        open.map(|(_, held)| held)
    }

    /// What stays reserved on `node` in spite of `loan`.
    pub(crate) fn reserved_against(&self, node: &Node, loan: &Loan<'_>) -> Reserved {
        node.reserved_by(|holder| Some(holder) != loan.taker && !self.lends(holder, loan))
    }

    /// Room for a request that has found none free, among what is reserved as well.
    pub(crate) fn backfill(&self, app: &App, taker: RequestRef, now: Timestamp) -> Option<Plans> {
        let loan = self.loan(app, taker, now)?;
        let partition = &self.requests[taker].terms().partition;
        let is_possible = self.nodes.free_for(partition).holds(&self.need(taker))
            && self.lenders(loan).any(|held| !held.claims.is_empty());
        is_possible.then(|| self.group(app, taker.request, now).plan(Basis::Lent(loan)).ok())?
    }

    /// Whether the reserved headroom that stops `loan` is all open to it.
    pub(crate) fn lends_headroom(
        &self,
        who: Requester<'_>,
        need: &Resources,
        loan: &Loan<'_>,
    ) -> bool {
        let is_open = |cap: &Cap<'_>| {
            self.reservations.iter().all(|(holder, held)| {
                charge(1);
                let is_under_cap = held.under.is_none_or(|under| under == cap.id())
                    && cap.counts(&self.queues, who, self.requester(holder));
                !is_under_cap || self.lends(holder, loan)
            })
        };
        let mut blocks = self.queues.cap_blocks(who, need, false);
        blocks.all(|block| matches!(block, QueueBlock::Cap { cap, .. } if is_open(&cap)))
    }

    /// The reservations that must give way to `newcomer`, since its turn comes before theirs.
    ///
    /// Only an application's first task overtakes, and only once. So one that keeps asking for a
    /// little more cannot hold a large request back.
    pub(crate) fn overtaken_by(&self, newcomer: RequestRef) -> Vec<RequestRef> {
        let app = &self.apps[&newcomer.app];
        let queue = &self.queues[app.queue].settings;
        let is_first_task = app.tally.grants.total() == app.live_masters
            && !app.is_master_request(newcomer.request);
        let Some(placer) = self
            .placer(app, &self.requests[newcomer])
            .filter(|_| is_first_task && queue.order != Some(QueueOrder::Fifo))
        else {
            return Vec::new();
        };
        let turn = self.turn_to_overtake(app, newcomer.request);
        let overtaken = self.reservations.iter().filter(|(holder, held)| {
            charge(1);
            let other = &self.apps[&holder.app];
            held.promise().is_some_and(|promise| promise.made_at < placer.waiting.since)
                && holder.app != newcomer.app
                && other.queue == app.queue
                && (queue.user_weights.is_none() || other.record.user == app.record.user)
                && other.priority(&self.queues) <= app.priority(&self.queues)
                && turn < self.turn_of(other, holder.request)
                && held.nodes().any(|key| placer.suits(&self.nodes[key]))
        });
        overtaken.map(|(holder, _)| holder).collect()
    }
}
