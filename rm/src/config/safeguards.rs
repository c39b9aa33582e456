//! What a new configuration would lose of the last one's access lists and limits.
//!
//! A file that was cut short is often valid, but it can only lack settings. So a safeguard that
//! is gone is a loss, and one that has another value is somebody's choice.

use std::cmp::Ordering;
use std::collections::BTreeMap;

use creel_common::access::Principal;
use creel_common::resources::{Limit, Quota};
use creel_common::sharing::{QueueState, Weight};
use creel_scheduler::{QueueSettings, Settings, queue_field};

use super::{Config, Retention, Timeouts};

/// Those that a file sets, by their fields.
#[derive(Default)]
struct Safeguards(BTreeMap<String, Safeguard>);

struct Safeguard {
    /// Whether anything would be less safe without it.
    binds: bool,
    /// Those that it limits. A percentage names none, and limits all.
    resources: Vec<String>,
}

impl Config {
    /// Each safeguard of `last` that this lacks, in a few words.
    pub(crate) fn losses(&self, last: &Self) -> Vec<String> {
        let mut losses = Vec::new();
        if !self.declares_queues && self.settings.queues != last.settings.queues {
            losses.push("every queue".to_owned());
        }
        let kept = Safeguards::of(self).0;
        for (field, old) in Safeguards::of(last).0.into_iter().filter(|(_, it)| it.binds) {
            match kept.get(&field) {
                None => losses.push(field),
                Some(new) if new.resources.is_empty() => {}
                Some(new) => {
                    let gone = old.resources.iter().filter(|it| !new.resources.contains(it));
                    losses.extend(gone.map(|resource| format!("{field}.{resource}")));
                }
            }
        }
        // The one value that is still valid when it is cut is a number.
        let is_digit = |c: char| c.is_ascii_digit() || c == '_' || c == '.';
        let rest = last.text.strip_prefix(&self.text).unwrap_or_default();
        if self.text.ends_with(is_digit) && rest.starts_with(is_digit) && !self.means_the_same(last)
        {
            losses.push(format!("the end of the number on line {}", self.text.lines().count()));
        }
        losses
    }

    fn means_the_same(&self, other: &Self) -> bool {
        self.settings == other.settings
            && self.retention == other.retention
            && self.storage == other.storage
    }
}

impl Safeguards {
    fn of(config: &Config) -> Self {
        let (mut all, settings) = (Self::default(), &config.settings);
        for (path, queue) in &settings.queues {
            all.add_queue(path, queue);
        }
        for (name, limit) in [
            ("max_running_apps", settings.max_running_apps),
            ("max_running_apps_per_user", settings.max_running_apps_per_user),
        ] {
            all.add(format!("scheduler.{name}"), limit.map(|_| true));
        }

        // Under the default, history would be deleted or work given up sooner, or a token would last longer.
        let (own, usual) = (config.retention, Retention::default());
        all.add_if_changed("retention.finished_apps", own.finished_apps.cmp(&usual.finished_apps));
        all.add_if_changed(
            "retention.max_finished_apps",
            own.max_finished_apps.cmp(&usual.max_finished_apps),
        );
        all.add_if_changed("retention.events", own.events.cmp(&usual.events));
        all.add_if_changed("retention.audit", own.audit.cmp(&usual.audit));
        all.add_if_changed("retention.results", own.results.cmp(&usual.results));
        all.add("storage.max_per_user".to_owned(), config.storage.max_per_user.map(|_| true));
        let (own, usual) = (config.timeouts, Timeouts::default());
        all.add_if_changed("timeouts.node", own.node.cmp(&usual.node));
        all.add_if_changed("timeouts.am", own.am.cmp(&usual.am));
        all.add_if_changed("timeouts.app_token", usual.app_token.cmp(&own.app_token));
        let (own, usual) = (settings.preemption_grace, Settings::default().preemption_grace);
        all.add_if_changed("scheduler.preemption_grace", own.cmp(&usual));
        all
    }

    fn add_queue(&mut self, path: &str, queue: &QueueSettings) {
        let field = |setting: &str| queue_field(path, setting);
        for (setting, binds) in [
            ("submit", queue.submit.as_ref().map(|list| !list.contains(&Principal::Everyone))),
            ("weight", queue.weight.map(|weight| weight == Weight::ZERO)),
            ("partitions", queue.partitions.as_ref().map(|_| true)),
            ("state", queue.state.map(|state| state != QueueState::Running)),
            ("preempt", queue.preempt.map(|is_on| !is_on)),
            ("preemptible", queue.preemptible.map(|is_on| !is_on)),
            ("max_lifetime", queue.max_lifetime.map(|_| true)),
            ("max_running_apps", queue.max_running_apps.map(|_| true)),
            ("max_running_apps_per_user", queue.max_running_apps_per_user.map(|_| true)),
            ("max_app_weight", queue.max_app_weight.map(|_| true)),
            ("max_app_priority", queue.max_app_priority.map(|_| true)),
        ] {
            self.add(field(setting), binds);
        }
        // Without it, the queue's containers could be preempted.
        self.add_quota(field("guaranteed"), queue.guaranteed.as_ref());
        self.add_quota(field("max"), queue.max.as_ref());
        self.add_quota(field("max_per_user"), queue.max_per_user.as_ref());
        self.add_quota(field("max_am_share"), queue.max_am_share.as_ref());
        let max_container = queue.max_container.clone().map(Quota::Amounts);
        self.add_quota(field("max_container"), max_container.as_ref());
        for (user, quota) in &queue.max_for_user {
            self.add_quota(field(&format!("max_for_user.{user}")), Some(quota));
        }
        for (partition, share) in &queue.in_partition {
            let field = |setting| field(&format!("in_partition.{partition}.{setting}"));
            self.add(field("weight"), share.weight.map(|weight| weight == Weight::ZERO));
            self.add_quota(field("guaranteed"), share.guaranteed.as_ref());
            self.add_quota(field("max"), share.max.as_ref());
        }
    }

    /// `binds` is `None` for a setting that the file does not have.
    fn add(&mut self, field: String, binds: Option<bool>) {
        self.0.extend(binds.map(|binds| (field, Safeguard { binds, resources: Vec::new() })));
    }

    /// `safety` is greater where the file's value is safer than the default.
    fn add_if_changed(&mut self, field: &str, safety: Ordering) {
        self.add(field.to_owned(), safety.is_ne().then_some(safety.is_gt()));
    }

    fn add_quota(&mut self, field: String, quota: Option<&Quota>) {
        // A table that was cut after its heading limits nothing.
        if let Some(quota) = quota.filter(|it| it.amounts() != Some(&Limit::NONE)) {
            let limited = quota.amounts().into_iter().flat_map(Limit::iter);
            let resources = limited.map(|(resource, _)| resource.to_string()).collect();
            self.0.insert(field, Safeguard { binds: true, resources });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FILE: &str = "[queues.open]\n[queues.payroll]\nweight = 2\nsubmit = [\"alice\"]\n\
        preempt = false\nstate = \"draining\"\npartitions = [\"gpu\"]\nmax_per_user = \"10%\"\n\
        [queues.payroll.max]\ncpu = 40\nmemory = 1024\n[queues.payroll.max_for_user]\nbob = \"5%\"\n\
        [scheduler]\nmax_running_apps = 12\n[retention]\naudit = \"3650d\"\nmax_finished_apps = 2_000_000\n";

    fn losses(text: &str) -> Option<Vec<String>> {
        Some(Config::of_text(text).ok()?.losses(&Config::of_text(FILE).unwrap()))
    }

    #[test]
    fn a_file_that_is_cut_anywhere_is_invalid_or_has_a_loss() {
        for cut in 0..FILE.trim_end().len() {
            assert_ne!(losses(&FILE[..cut]), Some(Vec::new()), "{}", &FILE[..cut]);
        }
        assert_eq!(losses("").unwrap()[0], "every queue");
    }

    #[test]
    fn what_keeps_work_from_preemption_or_a_queue_to_idle_room_is_a_safeguard() {
        let start = "[queues.a]\npartitions = [\"gpu\"]\n";
        for (end, lost) in [
            ("guaranteed = \"60%\"", "queues.a.guaranteed"),
            ("weight = 0", "queues.a.weight"),
            ("in_partition.gpu.guaranteed = \"60%\"", "queues.a.in_partition.gpu.guaranteed"),
            ("in_partition.gpu.weight = 0", "queues.a.in_partition.gpu.weight"),
            ("[scheduler]\npreemption_grace = \"1h\"", "scheduler.preemption_grace"),
        ] {
            let last = Config::of_text(&format!("{start}{end}")).unwrap();
            assert_eq!(Config::of_text(start).unwrap().losses(&last), [lost]);
        }
    }

    #[test]
    fn only_what_is_gone_is_a_loss() {
        for (old, new, expected) in [
            ("submit = [\"alice\"]", "", &["queues.payroll.submit"][..]),
            ("memory = 1024", "", &["queues.payroll.max.memory"]),
            ("cpu = 40\nmemory = 1024", "", &["queues.payroll.max"]),
            ("preempt = false", "", &["queues.payroll.preempt"]),
            ("bob = \"5%\"", "", &["queues.payroll.max_for_user.bob"]),
            ("audit = \"3650d\"", "", &["retention.audit"]),
            ("_000\n", "", &["the end of the number on line 18"]),
            ("[\"alice\"]", "[\"*\"]", &[]),
            ("draining", "running", &[]),
            ("[queues.payroll.max]\ncpu = 40\nmemory = 1024", "max = \"50%\"", &[]),
            ("weight = 2", "", &[]),
            ("[queues.open]", "", &[]),
        ] {
            assert_eq!(losses(&FILE.replace(old, new)).unwrap(), expected, "{old}");
        }
    }
}
