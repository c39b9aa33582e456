//! Stands in for one application's master. It asks what the real one asked, and again for what is cut short.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use creel_common::ids::{ContainerId, RequestId};
use creel_common::names::GangName;
use creel_common::problem::Problem;
use creel_common::resource_request::Ask;
use creel_common::time::Timestamp;

use super::history::Wish;
use super::named;
use super::tasks::Task;
use super::workload::{Step, Workload};
use crate::keys::RequestKey;
use crate::records::Allocation;

#[derive(Default)]
struct Request {
    wish: Option<Arc<Wish>>,
    is_wish_sent: bool,
    /// With when each was asked for.
    waiting: VecDeque<(Timestamp, Task)>,
    /// Wanted beyond those, and never really granted.
    unserved: u64,
    unserved_since: Timestamp,
    /// How many of those the replay has granted.
    served: u64,
    /// Under its present ID.
    granted: u64,
}

impl Request {
    fn wanted(&self) -> u64 {
        self.waiting.len() as u64 + self.unserved - self.served
    }
}

/// Its members are asked for again together, once the last has ended.
#[derive(Default)]
struct Gang {
    live: BTreeSet<ContainerId>,
    returned: Vec<(RequestKey, Task)>,
}

/// One of its containers.
pub struct Live {
    key: RequestKey,
    pub wish: Arc<Wish>,
    pub granted_at: Timestamp,
    /// `None` for one that was really never granted.
    pub task: Option<Task>,
}

impl Live {
    fn gang(&self) -> Option<(GangName, Timestamp)> {
        Some((self.wish.gang.clone()?, self.granted_at))
    }

    fn was_cut(&self) -> bool {
        self.task.iter().flat_map(|task| task.tries.last()).any(|it| it.cut_after.is_some())
    }
}

pub struct Master {
    pub workload: Workload,
    /// When its first attempt started here.
    pub began_at: Option<Timestamp>,
    requests: BTreeMap<RequestKey, Request>,
    changed: BTreeSet<RequestKey>,
    gangs: BTreeMap<(GangName, Timestamp), Gang>,
    pub live: BTreeMap<ContainerId, Live>,
    /// Those that it has asked for, and that have yet to end.
    tasks_left: u64,
    /// Those that wait now, of either kind. A count may be 10^12.
    waiting: u128,
    given_up: u64,
}

impl Master {
    pub fn new(workload: Workload) -> Self {
        let (requests, changed, gangs, live) = Default::default();
        Self {
            workload,
            began_at: None,
            requests,
            changed,
            gangs,
            live,
            tasks_left: 0,
            waiting: 0,
            given_up: 0,
        }
    }

    pub fn next_step_at(&self) -> Option<Timestamp> {
        Some(self.began_at? + self.workload.steps.front()?.at.since(self.workload.began_at?))
    }

    pub fn take_steps(&mut self, now: Timestamp) {
        while self.next_step_at().is_some_and(|time| time <= now)
            && let Some(step) = self.workload.steps.pop_front()
        {
            let Step { key, wish, tasks, unserved, gives_up, is_alone, .. } = step;
            let request = self.requests.entry(key).or_default();
            self.waiting -= u128::from(request.wanted());
            if gives_up > 0 {
                self.given_up = self.given_up.saturating_add(request.unserved - request.served);
            }
            if request.unserved == request.served {
                request.unserved_since = now;
            }
            if wish.is_some() {
                (request.wish, request.is_wish_sent) = (wish, false);
            }
            self.tasks_left += tasks.len() as u64;
            request.waiting.extend(tasks.into_iter().map(|task| (now, task)));
            (request.unserved, request.served) = (unserved, request.served.min(unserved));
            self.waiting += u128::from(request.wanted());
            self.changed.insert(key);
            if is_alone {
                break;
            }
        }
    }

    pub fn waiting(&self) -> u64 {
        self.waiting.try_into().unwrap_or(u64::MAX)
    }

    pub fn is_done(&self) -> bool {
        self.began_at.is_some() && self.workload.steps.is_empty() && self.tasks_left == 0
    }

    /// What it has not been granted, if it ends now.
    pub fn unserved(&self) -> u64 {
        let asked = self.requests.values().map(|request| request.waiting.len() as u64);
        let returned = self.gangs.values().map(|gang| gang.returned.len() as u64);
        let to_come = self.workload.steps.iter().map(|step| {
            let served = self.requests.get(&step.key).map_or(0, |request| request.served);
            step.tasks.len() as u64 + step.gives_up.saturating_sub(served)
        });
        asked.chain(returned).chain(to_come).fold(self.given_up, u64::saturating_add)
    }

    /// For a new attempt, which has none of the last one's requests.
    pub fn forget_requests(&mut self) {
        self.requests.values_mut().for_each(|it| (it.is_wish_sent, it.granted) = (false, 0));
        self.changed.extend(self.requests.keys());
    }

    /// One for each gang and each other request that has changed, so that a refusal spares the rest.
    pub fn calls(&mut self) -> Result<Vec<Allocation>, Problem> {
        let (mut calls, mut gangs) = (Vec::<Allocation>::new(), BTreeMap::new());
        for key in std::mem::take(&mut self.changed) {
            let Some(request) = self.requests.get_mut(&key) else { continue };
            let count = request.granted + request.wanted();
            let Some(wish) = request.wish.as_ref().filter(|_| count > 0 || request.is_wish_sent)
            else {
                continue;
            };
            let at = match &wish.gang {
                Some(name) => *gangs.entry(name.clone()).or_insert(calls.len()),
                None => calls.len(),
            };
            calls.resize_with(calls.len().max(at + 1), Allocation::default);
            let id: RequestId = named(&key.0.to_string())?;
            let mut ask = Ask::new(id.clone());
            if !std::mem::replace(&mut request.is_wish_sent, true) {
                ask = Ask { id: id.clone(), ..wish.ask.clone().into() };
                calls[at].caps.extend(wish.caps.as_deref().map(|caps| (id, Some(caps.clone()))));
            }
            calls[at].ask.push(Ask { count: Some(count), ..ask });
        }
        Ok(calls)
    }

    pub fn on_refusal(&mut self, asked: &[RequestId]) {
        for key in asked.iter().filter_map(key_of) {
            self.requests.entry(key).or_default().is_wish_sent = false;
        }
    }

    /// Also gives when its task was asked for.
    pub fn on_grant(
        &mut self,
        id: ContainerId,
        request: &RequestId,
        now: Timestamp,
    ) -> Option<(&Live, Timestamp)> {
        let key = key_of(request)?;
        let request = self.requests.get_mut(&key)?;
        self.waiting -= u128::from(request.wanted().min(1));
        let (asked_at, task) = request.waiting.pop_front().unzip();
        request.granted += 1;
        request.served = request.unserved.min(request.served + u64::from(task.is_none()));
        let live = Live { key, wish: request.wish.clone()?, granted_at: now, task };
        if let Some(gang) = live.gang() {
            self.gangs.entry(gang).or_default().live.insert(id);
        }
        Some((self.live.entry(id).or_insert(live), asked_at.unwrap_or(request.unserved_since)))
    }

    /// Returns it, and the members of its gang that must go with it.
    pub fn on_end(
        &mut self,
        id: ContainerId,
        is_cut: bool,
        now: Timestamp,
    ) -> Option<(Live, Vec<ContainerId>)> {
        let live = self.live.remove(&id)?;
        let again = live.task.clone().filter(|_| is_cut).and_then(next_try);
        self.tasks_left -= u64::from(live.task.is_some() && again.is_none());
        let (mut returned, mut others) =
            (Vec::from_iter(again.map(|it| (live.key, it))), Vec::new());
        if let Some(name) = live.gang()
            && let Some(gang) = self.gangs.get_mut(&name)
        {
            gang.live.remove(&id);
            if is_cut && gang.returned.is_empty() {
                // Those that really went on without it do so here.
                let goes = |it: &ContainerId| !live.was_cut() || self.live[it].was_cut();
                others.extend(gang.live.iter().copied().filter(goes));
            }
            gang.returned.append(&mut returned);
            if gang.live.is_empty() {
                returned = self.gangs.remove(&name).unwrap_or_default().returned;
            }
        }
        for (key, task) in returned {
            self.requests.entry(key).or_default().waiting.push_back((now, task));
            self.waiting += 1;
            self.changed.insert(key);
        }
        Some((live, others))
    }
}

/// Here a request's ID is its key, which tells it from those of other attempts.
fn key_of(id: &RequestId) -> Option<RequestKey> {
    id.as_str().parse().ok().map(RequestKey)
}

/// `None` for a task that was really cut short, and not replaced.
fn next_try(Task { mut tries, .. }: Task) -> Option<Task> {
    if tries.last()?.cut_after.is_some() {
        tries.pop();
    }
    (!tries.is_empty()).then_some(Task { tries, is_carried: false })
}
