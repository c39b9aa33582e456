//! The one validator of settings. It needs no cluster, so its verdict is the same everywhere.

use std::collections::BTreeSet;

use creel_common::lifecycle::Warning;
use creel_common::problem::Problem;
use creel_common::resources::{Limit, Quota, Resource, Resources};
use creel_common::sharing::{Partition, Weight};
use creel_common::text::nearest;
use creel_common::time::Span;

use crate::keys::{GuaranteeBase, QueueKey, QueueSettings, Settings, queue_field};
use crate::state::queues::QueueTree;

const MAX_QUEUES: usize = 10_000;
const NO_HALF_LIFE: &str = "must be above 0; leave it out for past use not to count";
const MAX_DEPTH: usize = 16;
const MAX_PARTITIONS: usize = 256;
const MAX_NETWORK_LEVELS: usize = 8;

impl Settings {
    /// Refuses what contradicts itself. The warnings are of what works, but perhaps not as meant.
    pub fn check(&self) -> Result<Vec<Warning>, Problem> {
        Problem::check_limit("queues", self.queues.len(), MAX_QUEUES, "queues")?;
        let levels = self.network_levels.len();
        Problem::check_limit("scheduler.network_levels", levels, MAX_NETWORK_LEVELS, "levels")?;
        if self.usage_half_life == Some(Span::ZERO) {
            let detail = format!("usage_half_life {NO_HALF_LIFE}");
            return Err(Problem::invalid("scheduler.usage_half_life", detail));
        }
        if self.reserve_for == Span::ZERO {
            return Err(Problem::invalid("scheduler.reserve_for", "reserve_for must be above 0"));
        }
        if self.partitions.contains_key(&Partition::DEFAULT) {
            return Err(Problem::invalid(
                "partitions.default",
                "the default partition is open to all, and has no settings",
            ));
        }
        let mut warnings = Vec::new();
        for (path, queue) in &self.queues {
            check_queue(path, queue)?;
            warnings.extend(misspelt_resources(path, queue));
        }
        let tree = QueueTree::new(self);
        self.check_rules(&tree)?;
        let named = self
            .queues
            .values()
            .flat_map(|queue| queue.in_partition.keys().chain(queue.partitions.iter().flatten()));
        let partitions: BTreeSet<&Partition> = named.chain([&Partition::DEFAULT]).collect();
        Problem::check_limit("queues", partitions.len(), MAX_PARTITIONS, "partitions")?;
        for partition in partitions {
            let check = SharesCheck { tree: &tree, partition, reaches: tree.reaching(partition) };
            check.below(QueueTree::ROOT, Some(1.0), Some(1.0), &mut warnings)?;
        }
        let mut seen = BTreeSet::new();
        warnings.retain(|warning| seen.insert(warning.detail.clone()));
        Ok(warnings)
    }

    fn check_rules(&self, tree: &QueueTree) -> Result<(), Problem> {
        for (at, rule) in self.queue_rules.iter().enumerate() {
            let fixed = rule.queue.replace("{user}", "").replace("{group}", "");
            let fault = match tree.resolve(&rule.queue) {
                _ if fixed.contains(['{', '}']) => {
                    "only {user} and {group} are filled in".to_owned()
                }
                _ if fixed != rule.queue => continue,
                Ok(key) if tree[key].is_parent => {
                    format!("queue {} has children, so it takes no applications", tree[key].path)
                }
                Ok(_) => continue,
                Err(cause) => cause,
            };
            return Err(Problem::invalid(format!("queue_rules[{at}].queue"), fault));
        }
        Ok(())
    }
}

fn check_queue(path: &str, queue: &QueueSettings) -> Result<(), Problem> {
    let table = queue_field(path, "");
    Problem::check_limit(
        table.trim_end_matches('.'),
        path.split('.').count(),
        MAX_DEPTH,
        "levels of queues",
    )?;
    let none_may_run = "must be at least 1; to hold a queue's work, set state = \"stopped\"";
    let has_weightless_user =
        queue.user_weights.iter().flatten().any(|(_, weight)| *weight == Weight::ZERO);
    let faults = [
        (
            "max_app_weight",
            queue.max_app_weight.is_some_and(|most| most < Weight::ONE),
            "must be at least 1, the default weight",
        ),
        (
            "max_app_priority",
            queue.max_app_priority.is_some_and(|most| most < 0),
            "must be at least 0, the default priority",
        ),
        (
            "max_lifetime",
            queue.max_lifetime == Some(Span::ZERO),
            "must be above 0; leave it out for no limit",
        ),
        ("usage_half_life", queue.usage_half_life == Some(Span::ZERO), NO_HALF_LIFE),
        ("max_running_apps", queue.max_running_apps == Some(0), none_may_run),
        ("max_running_apps_per_user", queue.max_running_apps_per_user == Some(0), none_may_run),
        ("user_weights", has_weightless_user, "must all be above 0"),
    ];
    match faults.into_iter().find(|(_, is_at_fault, _)| *is_at_fault) {
        Some((setting, _, cure)) => {
            Err(Problem::invalid(queue_field(path, setting), format!("{setting} {cure}")))
        }
        None => Ok(()),
    }
}

/// Any name is a custom resource, so a slip would otherwise limit nothing, in silence.
fn misspelt_resources(path: &str, queue: &QueueSettings) -> Vec<Warning> {
    let shares = queue.shares().flat_map(|(_, share)| [share.guaranteed, share.max]);
    let others = [
        queue.max_per_user.clone(),
        queue.max_am_share.clone(),
        queue.max_container.clone().map(Quota::Amounts),
    ];
    let quotas: Vec<Quota> =
        shares.chain(others).flatten().chain(queue.max_for_user.values().cloned()).collect();
    let warn = |(resource, _): (&Resource, u64)| {
        let Resource::Custom(name) = resource else { return None };
        let meant = if ["vcores", "cores"].contains(&&**name) {
            "cpu"
        } else {
            nearest(name, ["cpu", "memory", "gpu", "ports"])?
        };
        Some(Warning::new(
            "unknown_resource",
            format!("queue {path} names the custom resource `{name}`; did you mean `{meant}`?"),
        ))
    };
    quotas.iter().filter_map(Quota::amounts).flat_map(Limit::iter).filter_map(warn).collect()
}

/// Checks the guarantees and maxima in one partition against each other.
struct SharesCheck<'a> {
    tree: &'a QueueTree,
    partition: &'a Partition,
    reaches: BTreeSet<QueueKey>,
}

impl SharesCheck<'_> {
    /// `guaranteed` and `max` are the parent's fractions of the partition, where percentages alone give them.
    fn below(
        &self,
        parent: QueueKey,
        guaranteed: Option<f64>,
        max: Option<f64>,
        warnings: &mut Vec<Warning>,
    ) -> Result<(), Problem> {
        let promised = self.tree[parent].settings.share_in(self.partition).guaranteed;
        let (mut percentages, mut of_parent, mut amounts) = (0, 0, Resources::default());
        for key in self.tree[parent].children.iter().copied() {
            let queue = &self.tree[key];
            if !self.reaches.contains(&key) {
                if queue.settings.in_partition.contains_key(self.partition) {
                    let detail = format!(
                        "the queue may not use partition {}; add it to `partitions`",
                        self.partition
                    );
                    return Err(Problem::invalid(queue_field(&queue.path, "in_partition"), detail));
                }
                self.below(key, None, None, warnings)?;
                continue;
            }
            let share = queue.settings.share_in(self.partition);
            let field =
                queue.share_field(self.partition, "guaranteed", |share| share.guaranteed.is_some());
            let part = share.guaranteed.as_ref().and_then(Quota::fraction);
            percentages += part.unwrap_or(0);
            let is_of_parent = queue.settings.guaranteed_of == GuaranteeBase::Parent;
            of_parent += part.filter(|_| is_of_parent).unwrap_or(0);
            // Three thirds may each be rounded up.
            if percentages > Quota::WHOLE + Quota::WHOLE / 5000 {
                let total = Quota::Fraction(percentages);
                let detail = format!(
                    "with this, the guarantees {} add up to {total}, which is over 100%",
                    self.place(parent)
                );
                return Err(Problem::invalid(field, detail));
            }
            if part.is_some_and(|part| part > 0) && promised.is_none() && parent != QueueTree::ROOT
            {
                let detail = format!(
                    "{field} is a percentage of the guarantee of queue {}, which sets none",
                    self.tree[parent].path
                );
                warnings.push(Warning::new("no_effect", detail));
            }
            let of = |whole: Option<f64>, quota: &Quota| {
                Some(whole? * quota.fraction()? as f64 / Quota::WHOLE as f64)
            };
            let own_guarantee = share
                .guaranteed
                .as_ref()
                .and_then(|quota| of(guaranteed.filter(|_| is_of_parent), quota));
            let own_max = share.max.as_ref().map_or(max, |quota| of(max, quota));
            if let Some(excess) =
                excess(share.guaranteed.as_ref(), own_guarantee, share.max.as_ref(), own_max)
            {
                return Err(Problem::invalid(
                    field,
                    format!("the guarantee is above the queue's max: {excess}"),
                ));
            }
            if let Some(own) = share.guaranteed.as_ref().and_then(Quota::amounts) {
                amounts.add(&own.amounts());
            }
            self.below(key, own_guarantee, own_max, warnings)?;
        }
        let bounds = promised.as_ref().and_then(Quota::amounts).unwrap_or(const { &Limit::NONE });
        for (resource, most) in bounds.iter() {
            let in_percentages = Quota::Fraction(of_parent.min(Quota::WHOLE)).of(bounds);
            let total = amounts.get(resource) + in_percentages.get(resource).unwrap_or(0);
            if total > most {
                let Self { tree, partition, .. } = self;
                warnings.push(tree.scaling_warning(parent, partition, resource, total, most));
            }
        }
        Ok(())
    }

    fn place(&self, parent: QueueKey) -> String {
        self.tree.place_below(parent, self.partition)
    }
}

/// How a guarantee passes a maximum, where the two can be compared without a cluster.
fn excess(
    guaranteed: Option<&Quota>,
    guaranteed_part: Option<f64>,
    max: Option<&Quota>,
    max_part: Option<f64>,
) -> Option<String> {
    if let Some((guaranteed, max)) = guaranteed_part.zip(max_part) {
        let percent = |part: f64| Quota::Fraction((part * Quota::WHOLE as f64).round() as u64);
        return (guaranteed > max + 1e-9)
            .then(|| format!("{} of the cluster against {}", percent(guaranteed), percent(max)));
    }
    let amounts = guaranteed?.amounts()?.amounts();
    let (resource, most) = max?.amounts()?.exceeded_by(&Resources::default(), &amounts)?;
    Some(format!(
        "{resource} {} against {}",
        resource.show(amounts.get(resource)),
        resource.show(most)
    ))
}
