//! When containers are expected to end, and so when room will be free.
//!
//! A `timeout` is a promise, and plans rely on it. Without one they go by what the user's like work
//! has taken, and by `reserve_for` if they have run nothing. The order of the line always goes by
//! what was seen, since most work ends long before its limit.

use creel_common::launch::LaunchSpec;
use creel_common::lifecycle::CompletionReason;
use creel_common::names::UserName;
use creel_common::resource_request::Terms;
use creel_common::resources::Resources;
use creel_common::sharing::Partition;
use creel_common::time::{Span, Timestamp};
use smallvec::SmallVec;

use crate::keys::RequestKey;
use crate::keys::work::charge;
use crate::records::{Forecast, WorkKind};
use crate::state::State;
use crate::state::apps::{App, Container};
use crate::state::containers::HeldContainer;
use crate::state::nodes::Node;
use crate::state::queues::{Cap, CapKind, Requester};

/// Nothing is expected sooner than this, so that what is overdue is not looked at without pause.
const SOONEST: Span = Span::from_secs(1);
/// Work lets later work go first for this many times as long as it would fill its whole partition.
const PATIENCE: f64 = 100.0;
const LONGEST_PATIENCE: Span = Span::from_secs(24 * 3600);
/// A forecast of headroom reads no more. If these do not make enough, their last end is its guess.
const MOST_CONTAINERS_READ: usize = 2048;
const OLDEST_TASKS_READ: usize = 8;

impl App {
    pub(crate) fn kind_of<'a>(&self, container: &'a Container) -> WorkKind<'a> {
        WorkKind {
            size: container.size(),
            members: self.gang_of(container.grant.id.number).map_or(1, |it| it.1.len() as u64),
            timeout: container.time_limit(),
        }
    }

    /// How long a container that has just left `containers` ran, if that tells how long its like
    /// will. A gang counts once, at its last member's end.
    pub(crate) fn lesson_of<'a>(
        &self,
        container: &'a Container,
        reason: CompletionReason,
        now: Timestamp,
    ) -> Option<(WorkKind<'a>, Span)> {
        use CompletionReason::{Exited, Killed, Released, Stopped, TimedOut};
        let number = container.grant.id.number;
        let is_last = |(numbers, _)| !self.containers.has_any_beside(number, numbers);
        let counts = matches!(reason, Exited | Released | Stopped | TimedOut | Killed)
            && !self.is_master_request(container.request)
            && self.gang_of(number).is_none_or(is_last);
        counts.then(|| (self.kind_of(container), now.since(container.grant.at)))
    }
}

/// What one grant would give, and to whom: a waiting request's next, or the one that a dry run tries.
pub struct Work<'a> {
    pub user: &'a UserName,
    /// One for each ask.
    pub kinds: SmallVec<[WorkKind<'a>; 1]>,
}

impl<'a> Work<'a> {
    /// Each ask comes with how many containers it has.
    pub fn new(user: &'a UserName, asks: impl Iterator<Item = (&'a Terms, u64)>) -> Self {
        let kind = |(terms, members): (&'a Terms, u64)| WorkKind {
            size: &terms.resources,
            members,
            timeout: terms.time_limit(),
        };
        let mut kinds: SmallVec<[_; 1]> = asks.map(kind).collect();
        let members = kinds.iter().map(|kind| kind.members).sum();
        kinds.iter_mut().for_each(|kind| kind.members = members);
        Self { user, kinds }
    }
}

impl State {
    fn guess(&self, user: &UserName, kind: WorkKind<'_>) -> Option<Span> {
        charge(2);
        self.past_runs.get(user)?.guess(kind)
    }

    fn guess_or_default(&self, user: &UserName, kind: WorkKind<'_>) -> Span {
        self.guess(user, kind).unwrap_or(self.settings.reserve_for).max(SOONEST)
    }

    fn work<'a>(&'a self, app: &'a App, key: RequestKey) -> Work<'a> {
        let together = self.requests[app.record.id].together_with(key);
        Work::new(&app.record.user, together.map(|entry| (entry.terms(), entry.at_once())))
    }

    /// When the request's next grant would end, if it were made now.
    pub(crate) fn end_if_granted(&self, app: &App, key: RequestKey, now: Timestamp) -> Forecast {
        self.end_of(&self.work(app, key), Some(app), now)
    }

    pub(crate) fn end_of(&self, work: &Work<'_>, app: Option<&App>, now: Timestamp) -> Forecast {
        // Short tasks end first, so those that have ended say too little.
        let longest_running = |kind: WorkKind<'_>| {
            let app = app?;
            let mut oldest = app.containers.values().take(OLDEST_TASKS_READ);
            let like =
                oldest.find(|it| !app.is_master_request(it.request) && app.kind_of(it) == kind)?;
            Some(now.since(like.grant.at))
        };
        let end = |kind: &WorkKind<'_>| match kind.timeout {
            Some(limit) => Forecast::certain(now + limit),
            None => {
                let guess = self.guess_or_default(work.user, *kind);
                Forecast {
                    at: now + guess.max(longest_running(*kind).unwrap_or(guess)),
                    is_guess: true,
                }
            }
        };
        work.kinds.iter().map(end).fold(Forecast::certain(now), Forecast::and)
    }

    /// By itself, or else at the deadline of its node's drain.
    pub(crate) fn expected_end(
        &self,
        app: &App,
        container: &Container,
        now: Timestamp,
    ) -> Forecast {
        let own = self.own_end(app, container, now);
        let deadline = self.nodes[container.grant.node].record.drain.and_then(|it| it.deadline);
        let drained = deadline.map(|deadline| deadline.max(now) + stop_grace(container));
        drained.filter(|end| *end <= own.at).map_or(own, Forecast::certain)
    }

    /// One that outlasts its guess is given a quarter more, and that is doubled each time that it
    /// runs out. So a service is soon taken to go on and on.
    fn own_end(&self, app: &App, container: &Container, now: Timestamp) -> Forecast {
        let kind = app.kind_of(container);
        let began = container.start.as_ref().map_or(container.grant.at, |start| start.at);
        match kind.timeout {
            _ if container.stop.is_some() => Forecast::certain(now + stop_grace(container)),
            Some(limit) if now < began + limit => Forecast::certain(began + limit),
            Some(limit) => {
                Forecast { at: now + now.since(began + limit).max(SOONEST), is_guess: true }
            }
            None => {
                let guess = self.guess_or_default(&app.record.user, kind);
                let (due, step) = (began + guess, guess.millis() / 4);
                let steps = (now.since(due).millis() / step + 1).next_power_of_two();
                let more = if now < due { 0 } else { steps * step };
                Forecast { at: due + Span::from_millis(more), is_guess: true }
            }
        }
    }

    /// When `node` is expected to have `need` free, as its tasks end.
    pub(crate) fn expected_room(&self, node: &Node, need: &Resources, now: Timestamp) -> Forecast {
        let mut free = node.ledger.unheld();
        if free.holds(need) {
            return Forecast::certain(now);
        }
        let tasks = self.containers_on(node).filter(|held| !held.is_lasting());
        let ends =
            tasks.map(|held| (self.expected_end(held.app, held.container, now), held.size()));
        once_ended(ends.collect(), now, |size| {
            free.add(size);
            free.holds(need)
        })
    }

    /// When there is expected to be headroom for `need` under `cap`.
    pub(crate) fn expected_headroom(
        &self,
        who: Requester<'_>,
        need: &Resources,
        cap: &Cap<'_>,
        now: Timestamp,
    ) -> Forecast {
        let mut used = cap.balance.allocated.clone();
        let counted = self.containers_under(cap, who).into_iter();
        let ends = counted.map(|it| (self.expected_end(it.app, it.container, now), it.size()));
        once_ended(ends.collect(), now, |size| {
            used.subtract(size);
            cap.exceeded_by(&used, need).is_none()
        })
    }

    /// Those whose ends would give `who` headroom, of the oldest applications first.
    pub(crate) fn containers_under(
        &self,
        cap: &Cap<'_>,
        who: Requester<'_>,
    ) -> Vec<HeldContainer<'_>> {
        charge(self.apps.len());
        let apps = self.app_ids().into_iter().map(|id| &self.apps[&id]);
        let apps = apps.filter(|app| self.queues.is_within(app.queue, cap.queue));
        let apps = apps.filter(|app| cap.kind != CapKind::User || app.record.user == *who.user);
        let live = apps.flat_map(|app| app.containers.values().map(move |it| self.held(app, it)));
        let counted = live.take(MOST_CONTAINERS_READ).filter(|held| {
            let other = held.app.requester(held.container.request, &held.terms.partition);
            cap.counts(&self.queues, who, other) && (who.is_master || !held.is_lasting())
        });
        counted.collect()
    }

    /// The time from which nothing new goes ahead of the request for being shorter.
    pub(crate) fn turn_of(&self, app: &App, key: RequestKey) -> Timestamp {
        self.turn_if(app, key, Span::ZERO)
    }

    /// Work of which nothing is known is not taken to be short, where that would cost another its room.
    pub(crate) fn turn_to_overtake(&self, app: &App, key: RequestKey) -> Timestamp {
        self.turn_if(app, key, Span::from_millis(u64::MAX))
    }

    fn turn_if(&self, app: &App, key: RequestKey, unknown_run: Span) -> Timestamp {
        let requests = &self.requests[app.record.id];
        let Some(waiting) = requests[key].waiting.as_ref() else { return Timestamp::default() };
        if app.is_master_request(key) {
            return waiting.since;
        }
        // Many short tasks are not short work.
        let all = requests.need(key).times(requests[key].outstanding() / requests[key].at_once());
        let run = self.expected_run(&self.work(app, key)).unwrap_or(unknown_run);
        waiting.since + self.patience(run, &all, &waiting.shape.partition)
    }

    pub(crate) fn expected_run(&self, work: &Work<'_>) -> Option<Span> {
        let expected = |kind: &WorkKind<'_>| {
            self.guess(work.user, *kind).into_iter().chain(kind.timeout).min()
        };
        work.kinds.iter().filter_map(expected).max()
    }

    /// It is longer for work that is expected to take much of its partition for long.
    pub(crate) fn patience(&self, run: Span, need: &Resources, partition: &Partition) -> Span {
        if run == Span::ZERO {
            return run;
        }
        let share = need.dominant_share(&self.nodes.within_reach_of(partition));
        Span::from_millis((PATIENCE * share * run.millis() as f64) as u64).min(LONGEST_PATIENCE)
    }
}

fn stop_grace(container: &Container) -> Span {
    let grace = container.launch.as_ref().and_then(|spec| spec.stop_grace);
    grace.unwrap_or(LaunchSpec::DEFAULT_STOP_GRACE).max(SOONEST)
}

/// When enough of these containers will have ended. `is_enough` hears of each in turn.
fn once_ended<'a>(
    mut ends: Vec<(Forecast, &'a Resources)>,
    now: Timestamp,
    mut is_enough: impl FnMut(&'a Resources) -> bool,
) -> Forecast {
    ends.sort_by_key(|(end, _)| (end.at, end.is_guess));
    let mut last = Forecast::certain(now);
    for (end, size) in ends {
        last = last.and(end);
        if is_enough(size) {
            return last;
        }
    }
    Forecast { is_guess: true, ..last }
}
