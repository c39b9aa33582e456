//! The resource manager: the real scheduler, before a database that commits when it pleases.

mod mailboxes;
mod yarn;

use std::collections::VecDeque;
use std::rc::Rc;

use creel_common::ids::AppId;
use creel_common::lifecycle::FinalStatus;
use creel_common::problem::{Code, Problem};
use creel_common::time::Timestamp;
use creel_scheduler::{
    Cursor, Errand, Journal, NewApp, NodeKey, Output, Scheduler, Settings, Writer, input,
};

use crate::database::Database;
use crate::network::{Call, Caller, MasterCall, Network, Reply};
pub use mailboxes::NODE_TIMEOUT;
use mailboxes::{MASTER_TIMEOUT, Mailboxes};

/// Few, so that a crash can fall between the grants of one ask.
const ATTEMPTS_PER_SLICE: usize = 2;

enum Answer {
    Known(Reply),
    /// Whatever is in its mailbox after the commit.
    Events(AppId),
    /// As much of that as a YARN master is to have, by this cursor.
    Response(AppId, Cursor),
}

struct Slice {
    output: Output,
    settings: Rc<Settings>,
    answer: Option<(Caller, u64, Answer)>,
}

pub struct ResourceManager {
    scheduler: Scheduler,
    settings: Rc<Settings>,
    started_at: Timestamp,
    uncommitted: VecDeque<Slice>,
    mailboxes: Mailboxes,
    /// Each ends at a later tick, by when its snapshot is stale.
    errands: VecDeque<Errand>,
    /// Rules that were in play at a grant, and leave no record.
    pub rules_met: Vec<&'static str>,
}

impl ResourceManager {
    /// It must serve nobody until its first slice is committed, and has filled the mailboxes.
    pub fn start(
        database: &mut Database,
        settings: Rc<Settings>,
        longest_search: usize,
        now: Timestamp,
    ) -> Self {
        let (epoch, restored_seconds) = database.begin_epoch(now);
        let (last_app_number, journal) = (database.last_app_number(), database.journal.clone());
        let scheduler =
            Scheduler::recover((*settings).clone(), epoch, last_app_number, journal).unwrap();
        let (uncommitted, mailboxes, errands, rules_met) = Default::default();
        let mut manager = Self {
            scheduler,
            settings,
            started_at: now,
            uncommitted,
            mailboxes,
            errands,
            rules_met,
        };
        manager.tell(now, |it| {
            it.apply(input::Delegate { above: longest_search }).unwrap();
            restored_seconds
                .into_iter()
                .for_each(|s| it.apply(input::Restore { seconds: s }).unwrap())
        });
        manager
    }

    /// Runs a command that nobody waits for.
    pub fn tell(&mut self, now: Timestamp, command: impl FnOnce(&mut Writer<'_>)) {
        command(&mut self.scheduler.at(now));
        self.end_slice(None, now);
    }

    pub fn reload(&mut self, settings: Rc<Settings>, now: Timestamp) {
        self.settings = settings.clone();
        self.tell(now, |scheduler| {
            drop(scheduler.apply(input::Reload { settings: (*settings).clone() }).unwrap())
        });
    }

    fn end_slice(&mut self, answer: Option<(Caller, u64, Answer)>, now: Timestamp) {
        self.scheduler.at(now).apply(input::Schedule { budget: ATTEMPTS_PER_SLICE }).unwrap();
        if self.scheduler.has_errand() {
            self.errands.extend(self.scheduler.at(now).apply(input::BeginErrand {}).unwrap());
        }
        let (output, settings) = (self.scheduler.take_output(), self.settings.clone());
        output.journal.grants.iter().for_each(|grant| self.note_rules(grant.node));
        self.uncommitted.push_back(Slice { output, settings, answer });
        assert_eq!(self.scheduler.check(), Vec::<String>::new(), "the scheduler's own check");
    }

    fn note_rules(&mut self, granted_on: NodeKey) {
        let name = &self.scheduler.node_description(granted_on).unwrap().name;
        let is_reserved = self.scheduler.node(name).is_ok_and(|node| !node.reserved.is_zero());
        self.rules_met.extend(is_reserved.then_some("granted on a reserved node"));
        let queues = self.scheduler.snapshot_queues().views();
        let has_past = queues.into_iter().any(|queue| queue.past_share > Some(0.0));
        self.rules_met.extend(has_past.then_some("granted while past use counted"));
    }

    /// Does what its timers call for.
    pub fn tick(&mut self, now: Timestamp) {
        if let Some((name, session)) = self.mailboxes.give_up_node(now) {
            self.tell(now, |scheduler| {
                scheduler
                    .apply(input::NodeSilent { node: name, session, timeout: NODE_TIMEOUT })
                    .unwrap()
            });
        } else if let Some((app, attempt)) = self.mailboxes.give_up_master(now) {
            self.tell(now, |it| {
                it.apply(input::MasterSilent { app, attempt, timeout: MASTER_TIMEOUT }).unwrap()
            });
        } else if self.scheduler.awaits_nodes() && self.started_at + NODE_TIMEOUT < now {
            self.tell(now, |scheduler| scheduler.apply(input::NodesOverdue {}).unwrap());
        } else if let Some(errand) = self.errands.pop_front() {
            self.tell(now, |scheduler| scheduler.apply(errand.run()).unwrap());
        } else if self.scheduler.has_errand()
            || self.scheduler.next_deadline().is_some_and(|deadline| deadline <= now)
        {
            self.end_slice(None, now);
        }
    }

    pub fn serve(
        &mut self,
        caller: Caller,
        call_number: u64,
        call: Call,
        database: &Database,
        network: &mut Network,
    ) {
        let now = network.now;
        let answer = match call {
            Call::Poll { name, session, ack } => {
                let orders = self.mailboxes.hear_node(&name, session, now).map(|it| {
                    Reply::Orders(it.orders[ack as usize..].to_vec(), it.orders.len() as u64)
                });
                let reply = orders.unwrap_or(Reply::Refused(Code::RegisterAgain));
                return network.reply(caller, call_number, reply);
            }
            Call::Report { name, session, reports } => {
                self.mailboxes.hear_node(&name, session, now);
                let reported = self.scheduler.at(now).apply(input::NodeReports {
                    node: name,
                    session,
                    reports,
                });
                reported.map(|()| Answer::Known(Reply::Done))
            }
            Call::Join(joining) => self
                .scheduler
                .at(now)
                .apply(input::RegisterNode { joining: *joining })
                .map(Reply::RegisteredNode)
                .map(Answer::Known),
            Call::Submit(new) => {
                self.submit(*new, database, now).map(Reply::Submitted).map(Answer::Known)
            }
            Call::Master { app, attempt, call } => {
                // A restore takes back `seq`, which is all that tells an old call from a new one.
                if matches!(call, MasterCall::Register) && database.restored_in > 0 {
                    network
                        .packets
                        .retain(|it| it.caller != caller || it.call_number >= call_number);
                }
                self.serve_master(app, attempt, call, database, now)
            }
        };
        let answer = answer.unwrap_or_else(|problem| Answer::Known(Reply::Refused(problem.code)));
        self.end_slice(Some((caller, call_number, answer)), now);
    }

    /// Its name stands for an idempotency key.
    fn submit(
        &mut self,
        new: NewApp,
        database: &Database,
        now: Timestamp,
    ) -> Result<AppId, Problem> {
        let journals =
            self.uncommitted.iter().map(|slice| &slice.output.journal).chain([&database.journal]);
        let mut apps = journals.flat_map(|journal| journal.apps.values());
        match apps.find(|app| app.name == new.name) {
            Some(earlier) => Ok(earlier.id),
            None => Ok(self.scheduler.at(now).apply(input::Submit { new })?.id),
        }
    }

    fn serve_master(
        &mut self,
        app: AppId,
        attempt: Option<u32>,
        call: MasterCall,
        database: &Database,
        now: Timestamp,
    ) -> Result<Answer, Problem> {
        let mut scheduler = self.scheduler.at(now);
        if scheduler.may_learn_of_app(app) {
            return Err(Problem::new(Code::Unavailable, "nodes may yet bring it back"));
        }
        scheduler.progress(app)?;
        scheduler.check_attempt(app, attempt)?;
        if !matches!(call, MasterCall::Status) {
            self.mailboxes.hear_master(app, now);
        }
        Ok(Answer::Known(match call {
            MasterCall::Status => Reply::Active,
            MasterCall::Register => {
                scheduler.apply(input::Register { app, tracking_url: None })?;
                scheduler.apply(input::RestoreNoted { app }).unwrap();
                let inventory = Box::new(scheduler.inventory(app, now).unwrap());
                Reply::Registered { inventory, restored_in: database.restored_in }
            }
            MasterCall::Allocate(call) => {
                let warnings = scheduler.apply(input::Allocate { app, call: *call })?.warnings;
                if warnings.iter().all(|warning| warning.code != "restored") {
                    return Ok(Answer::Events(app));
                }
                // A master takes that warning as it takes this refusal.
                Reply::Refused(Code::StaleCall)
            }
            MasterCall::Yarn(call) => {
                return yarn::serve(&mut scheduler, &self.mailboxes, app, call);
            }
            MasterCall::Finish => {
                scheduler
                    .apply(input::Finish {
                        app,
                        status: FinalStatus::Succeeded,
                        diagnostics: String::new(),
                    })
                    .unwrap();
                Reply::Done
            }
        }))
    }

    pub fn waits(&self, app: AppId, now: Timestamp) -> Vec<String> {
        let requests = self.scheduler.inventory(app, now).into_iter().flat_map(|it| it.requests);
        requests
            .filter_map(|it| Some(format!("{}: {}", it.request.id, it.wait?.cause.detail)))
            .collect()
    }

    /// The records of the oldest slice that is not stored, and the settings that they were made under.
    pub fn next_commit(&self) -> Option<(&Journal, &Settings)> {
        self.uncommitted.front().map(|slice| (&slice.output.journal, &*slice.settings))
    }

    /// Stores that slice. Without a `network`, it crashes before it can tell anyone.
    pub fn commit(&mut self, database: &mut Database, network: Option<&mut Network>) {
        let Some(Slice { output, answer, .. }) = self.uncommitted.pop_front() else { return };
        database.journal.append(output.journal);
        let Some(network) = network else { return };
        self.mailboxes.deliver(output.messages, network.now);
        let Some((caller, call_number, answer)) = answer else { return };
        let reply = match answer {
            Answer::Known(reply) => reply,
            Answer::Events(app) => Reply::Events(self.mailboxes.events(app)),
            Answer::Response(app, cursor) => yarn::response(&self.mailboxes, app, cursor),
        };
        network.reply(caller, call_number, reply);
    }
}
