//! Which queue an application goes to, and what it may ask for there.

use std::collections::BTreeSet;

use creel_common::access::Identity;
use creel_common::problem::{Code, Problem};
use creel_common::resource_request::Terms;
use creel_common::sharing::{Partition, Weight};
use creel_common::time::Span;

use super::{Barrier, QueueKey, QueueTree};
use crate::Actor;
use crate::explain::listed;
use crate::settings::{DEFAULT_QUEUE, QueueRule, queue_field};

impl QueueTree {
    fn admits(&self, key: QueueKey, actor: &Actor) -> bool {
        actor.is_admin
            || self[key].settings.submit.as_ref().is_none_or(|list| actor.identity.is_in(list))
    }

    pub fn is_administered_by(&self, key: QueueKey, actor: &Actor) -> bool {
        actor.is_admin
            || self.lineage(key).any(|key| actor.identity.is_in(&self[key].settings.admins))
    }

    /// The queue for a submission that names `name`, or none.
    pub fn choose(
        &self,
        name: Option<&str>,
        actor: &Actor,
        rules: &[QueueRule],
    ) -> Result<QueueKey, Problem> {
        let found = match name {
            Some(name) => self.resolve(name),
            None => self
                .by_rule(actor, rules)
                .or_else(|| self.resolve(DEFAULT_QUEUE).ok())
                .ok_or_else(|| {
                    format!(
                        "this cluster has no default queue, and no rule gives one for {}",
                        actor.identity.user
                    )
                }),
        };
        let (code, cause) = match found.map(|key| (key, &self[key])) {
            Err(cause) => (Code::InvalidField, cause),
            Ok((_, queue)) if queue.is_parent => (
                Code::InvalidField,
                format!("queue {} takes no applications, since it has children", queue.path),
            ),
            Ok((key, queue)) if !self.admits(key, actor) => {
                let setting = self.origin(key, "submit", |settings| &settings.submit);
                (
                    Code::Forbidden,
                    format!(
                        "queue {} does not admit {} ({setting})",
                        queue.path, actor.identity.user
                    ),
                )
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
                (
                    Code::QueueClosed,
                    format!(
                        "queue {} is {}, and takes no applications ({why})",
                        queue.path,
                        queue.state()
                    ),
                )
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
        const SHOWN: usize = 50;
        let Identity { user, .. } = &actor.identity;
        let open = self.keys().filter(|key| self[*key].accepts_apps() && self.admits(*key, actor));
        match listed(open.map(|key| &self[key].path), SHOWN) {
            paths if paths.is_empty() => format!("no queue is open to {user}"),
            paths => format!("name one of: {paths}"),
        }
    }

    /// A partition that any queue lists is for those that do. The rest are for queues that list none.
    pub fn may_use(&self, key: QueueKey, partition: &Partition) -> bool {
        partition.is_default()
            || match &self[key].settings.partitions {
                Some(list) => {
                    list.iter().any(|listed| listed == partition || listed.as_str() == "*")
                }
                None => !self.listed_partitions.contains(partition),
            }
    }

    /// The queues that may use `partition`, or have one below them that may.
    pub fn reaching(&self, partition: &Partition) -> BTreeSet<QueueKey> {
        let leaves =
            self.keys().filter(|key| !self[*key].is_parent && self.may_use(*key, partition));
        leaves.flat_map(|key| self.lineage(key)).collect()
    }

    /// Refuses an ask that the queue would never serve.
    pub fn check_terms(&self, key: QueueKey, terms: &Terms) -> Result<(), Problem> {
        let Some(barrier) = self.lasting_barrier(key, &terms.partition, &terms.resources) else {
            return Ok(());
        };
        let (code, field) = match barrier {
            Barrier::Partition { .. } => (Code::Forbidden, "partition"),
            _ => (Code::LimitExceeded, "resources"),
        };
        Err(Problem::new(code, barrier.cause(self).detail).at(field))
    }

    pub fn max_app_weight(&self, key: QueueKey) -> Weight {
        self[key].settings.max_app_weight.unwrap_or_default()
    }

    /// Checks what an application's owner may set. An admin is bound only by what makes sense.
    pub fn check_standing(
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
            refuse(
                "weight",
                weight.to_string(),
                most.to_string(),
                self.origin(key, "max_app_weight", |it| &it.max_app_weight),
            )?;
        }
        match priority
            .zip(self[key].settings.max_app_priority)
            .filter(|(priority, most)| priority > most)
        {
            Some((priority, most)) => refuse(
                "priority",
                priority.to_string(),
                most.to_string(),
                self.origin(key, "max_app_priority", |it| &it.max_app_priority),
            ),
            None => Ok(()),
        }
    }

    /// The shortest `max_lifetime` on the queue or above it, and its setting.
    pub fn max_lifetime(&self, key: QueueKey) -> Option<(Span, String)> {
        let (span, key) = self
            .lineage(key)
            .filter_map(|key| Some((self[key].settings.max_lifetime?, key)))
            .min()?;
        Some((span, queue_field(&self[key].path, "max_lifetime")))
    }
}
