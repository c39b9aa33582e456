//! Which queue an application goes or moves to, and what it may ask for there.

use creel_common::access::Identity;
use creel_common::ids::RequestId;
use creel_common::problem::{Code, Problem};
use creel_common::resource_request::{Ask, ResourceRequest, Terms};
use creel_common::sharing::Weight;
use creel_common::time::Timestamp;

use crate::keys::{Actor, DEFAULT_QUEUE, QueueKey, QueueRule, listed, queue_field};
use crate::state::State;
use crate::state::apps::App;
use crate::state::queues::{CapKind, QueueBlock, QueueTree, Requester};

impl QueueTree {
    fn admits(&self, key: QueueKey, actor: &Actor) -> bool {
        actor.is_admin
            || self[key].settings.submit.as_ref().is_none_or(|list| actor.identity.is_in(list))
    }

    /// The queue for a submission that names `name`, or none.
    pub fn choose(
        &self,
        name: Option<&str>,
        actor: &Actor,
        rules: &[QueueRule],
    ) -> Result<QueueKey, Problem> {
        let user = &actor.identity.user;
        let found = match name {
            Some(name) => self.resolve(name),
            None => {
                let found = self.by_rule(actor, rules).or_else(|| self.resolve(DEFAULT_QUEUE).ok());
                found.ok_or_else(|| {
                    format!("this cluster has no default queue, and no rule gives one for {user}")
                })
            }
        };
        let (code, cause) = match found.map(|key| (key, &self[key])) {
            Err(cause) => (Code::InvalidField, cause),
            Ok((_, queue)) if queue.is_parent => (
                Code::InvalidField,
                format!("queue {} takes no applications, since it has children", queue.path),
            ),
            Ok((key, queue)) if !self.admits(key, actor) => {
                let setting = self.origin(key, "submit", |settings| &settings.submit);
                (Code::Forbidden, format!("queue {} does not admit {user} ({setting})", queue.path))
            }
            Ok((key, queue)) if queue.accepts_apps() => return Ok(key),
            Ok((_, queue)) => {
                let origin = queue
                    .state
                    .map(|(_, origin)| &self[origin])
                    .filter(|origin| origin.is_configured);
                let why = origin.map_or("it has left the configuration".to_owned(), |origin| {
                    queue_field(&origin.path, "state")
                });
                let (path, state) = (&queue.path, queue.state());
                let detail = format!("queue {path} is {state}, and takes no applications ({why})");
                (Code::QueueClosed, detail)
            }
        };
        Err(Problem::new(code, format!("{cause}; {}", self.choices(actor))).at("queue"))
    }

    /// A rule is passed over where its queue is missing, or is not for this user.
    fn by_rule(&self, actor: &Actor, rules: &[QueueRule]) -> Option<QueueKey> {
        let targets = rules.iter().flat_map(|rule| rule.targets(&actor.identity));
        targets
            .filter_map(|name| self.resolve(&name).ok())
            .find(|key| self[*key].is_leaf() && self.admits(*key, actor))
    }

    fn choices(&self, actor: &Actor) -> String {
        const QUEUES_SHOWN: usize = 50;
        let Identity { user, .. } = &actor.identity;
        let open = self.keys().filter(|key| self[*key].accepts_apps() && self.admits(*key, actor));
        match listed(open.map(|key| &self[key].path), QUEUES_SHOWN) {
            paths if paths.is_empty() => format!("no queue is open to {user}"),
            paths => format!("name one of: {paths}"),
        }
    }

    /// Refuses an ask that the queue would never serve.
    pub fn check_terms(&self, key: QueueKey, terms: &Terms) -> Result<(), Problem> {
        let Some(block) = self.lasting_block(key, &terms.partition, &terms.resources) else {
            return Ok(());
        };
        let (code, field) = match block {
            QueueBlock::Partition { .. } => (Code::Forbidden, "partition"),
            _ => (Code::LimitExceeded, "resources"),
        };
        Err(Problem::new(code, block.cause(self).detail).at(field))
    }

    /// Checks what an application's owner may set. An admin is bound only by what makes sense.
    pub fn check_weight_and_priority(
        &self,
        key: QueueKey,
        weight: Option<Weight>,
        priority: Option<i32>,
        is_admin: bool,
    ) -> Result<(), Problem> {
        if weight == Some(Weight::ZERO) {
            return Err(Problem::invalid("weight", "an application's weight must be above 0"));
        }
        let refuse = |field: &str, value: String, most: String, setting: String| {
            let detail = format!(
                "{field} {value} is above the {most} that queue {} allows ({setting})",
                self[key].path
            );
            if is_admin { Ok(()) } else { Err(Problem::new(Code::LimitExceeded, detail).at(field)) }
        };
        let most = self.max_app_weight(key);
        if let Some(weight) = weight.filter(|weight| *weight > most) {
            let setting = self.origin(key, "max_app_weight", |it| &it.max_app_weight);
            refuse("weight", weight.to_string(), most.to_string(), setting)?;
        }
        match priority
            .zip(self[key].settings.max_app_priority)
            .filter(|(priority, most)| priority > most)
        {
            Some((priority, most)) => {
                let setting = self.origin(key, "max_app_priority", |it| &it.max_app_priority);
                refuse("priority", priority.to_string(), most.to_string(), setting)
            }
            None => Ok(()),
        }
    }
}

impl State {
    /// A move never takes a queue past a limit, and never ends the application.
    pub(crate) fn check_move(
        &self,
        app: &App,
        target: QueueKey,
        now: Timestamp,
    ) -> Result<(), Problem> {
        let (record, path) = (&app.record, &self.queues[target].path);
        let full = |cause: String| {
            Err(Problem::new(
                Code::QueueFull,
                format!("{} cannot move to queue {path}: {cause}", record.id),
            ))
        };
        if let Some((most, setting)) =
            self.queues.max_lifetime(target).filter(|(most, _)| record.submitted_at + *most <= now)
        {
            return full(format!("it is older than the {most} that the queue allows ({setting})"));
        }
        // The queues above both already count it.
        let is_new = |queue| !self.queues.is_within(app.queue, queue);
        if let Some(limit) = self
            .queues
            .running_limit(target, &record.user)
            .filter(|(queue, ..)| app.last_container > 0 && is_new(*queue))
        {
            return full(self.running_limit_cause(limit, &record.user).detail);
        }
        for (partition, usage) in &app.partitions {
            let demand = self.requests[record.id].demands().get(partition);
            let wanted = demand.into_iter().flat_map(|demand| demand.sizes.keys());
            let refusal = wanted
                .chain(usage.sizes.keys())
                .find_map(|size| self.queues.lasting_block(target, partition, size));
            let who = Requester {
                queue: target,
                user: &record.user,
                partition,
                is_master: app.live_masters > 0,
            };
            let excess = self.queues.caps(who).filter(|cap| is_new(cap.queue)).find_map(|cap| {
                let held = match cap.kind {
                    CapKind::Partition => &usage.allocated,
                    CapKind::Masters => &app.held_by_masters,
                    CapKind::Total | CapKind::User => &app.allocated,
                };
                let (resource, most) = cap.exceeded_by(&cap.balance.allocated, held)?;
                Some(QueueBlock::Cap { cap, who, resource, most, asked: held.get(resource) })
            });
            if let Some(block) = refusal.or(excess) {
                return full(block.cause(&self.queues).detail);
            }
        }
        Ok(())
    }
}

/// The request for a master's first container.
pub fn master_request(ask: Ask) -> Result<ResourceRequest, Problem> {
    if ask.launch.is_none() {
        return Err(Problem::invalid(
            "am.launch",
            "`launch` is required: it is the command that starts the master",
        ));
    }
    let ask = Ask { id: RequestId::master(), count: Some(1), priority: Some(i32::MIN), ..ask };
    ask.resolve(None).map_err(|problem| problem.within("am"))
}
