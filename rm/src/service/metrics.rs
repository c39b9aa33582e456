//! The resource manager's metrics. Queues and nodes' resources are the only labels that vary.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;

use creel_common::lifecycle::CompletionReason;
use creel_common::problem::Problem;
use creel_common::resource_request::LocalityCounts;
use creel_common::resources::{Resource, Resources};
use creel_common::server::metrics::{
    Counted, Labels, Scrape, amount, base_units, labels, resource_label,
};
use creel_scheduler::{Account, ClusterView, Counters, Figures, QueueView, Totals};

use super::Service;
use super::access::Reader;
use super::usage::queue_and_ancestors;

type Figure = fn(&Figures) -> &Resources;

impl Service {
    /// It answers while the resource manager recovers too, with what is known without a scheduler.
    pub async fn metrics(&self, reader: Reader) -> Scrape {
        let (mut scrape, timings) = (Scrape::default(), &self.timings);
        let is_ready = self.add_scheduler(&mut scrape, reader).await.is_ok();
        scrape.gauge("ready", "1 while it is scheduling", f64::from(is_ready));
        let failures = timings.failed_commits.load(Relaxed) as f64;
        scrape.counter("commit_failures", "Commits that failed", failures);
        for (name, help, histogram) in [
            ("commit_seconds", "The time to store a batch on disk", &timings.commits),
            ("scheduling_slice_seconds", "The time to decide a slice of work", &timings.slices),
            (
                "command_seconds",
                "From a call's reaching the scheduler's queue until its result is on disk",
                &timings.commands,
            ),
        ] {
            scrape.add(name, help, histogram.clone());
        }
        let help = "The time to answer a call that is no long poll";
        scrape.add("http_request_seconds", help, timings.routes.clone());
        scrape
    }

    async fn add_scheduler(&self, scrape: &mut Scrape, reader: Reader) -> Result<(), Problem> {
        let (cluster, counters) = self.ask(|it, _| (it.cluster(), it.counters().clone())).await?;
        let (accounts, (queues, _)) =
            (self.accounts().await?, self.snapshot_queues(&reader).await?);
        // Any name may be asked for, so only those that nodes offer are shown.
        let offered = cluster.capacity.iter().map(|(it, _)| it).filter(|it| *it > Resource::Memory);
        let resources =
            Vec::from_iter([Resource::Cpu, Resource::Memory].into_iter().chain(offered));
        add_cluster(scrape, &cluster, &resources);
        add_counters(scrape, &counters);
        add_queues(scrape, &queues, &resources);
        add_totals(scrape, &accounts, &queues, &resources);
        Ok(())
    }
}

fn counts_by<const N: usize>(label: &'static str, counts: [(&str, u64); N]) -> [(Labels, f64); N] {
    counts.map(|(value, count)| (labels([(label, value)]), count as f64))
}

fn in_queue(path: &str, resource: &Resource) -> Labels {
    labels([("queue", path), ("resource", resource_label(resource))])
}

fn add_cluster(scrape: &mut Scrape, cluster: &ClusterView, resources: &[Resource]) {
    let usage = &cluster.usage;
    let nodes = [
        ("running", cluster.running_nodes),
        ("unhealthy", cluster.unhealthy_nodes),
        ("draining", cluster.draining_nodes),
        ("drained", cluster.drained_nodes),
        ("lost", cluster.lost_nodes),
    ];
    scrape.gauges("nodes", "Nodes", counts_by("state", nodes));
    let help = "Rises each time that it starts from the database";
    scrape.gauge("epoch", help, cluster.epoch.number.into());
    let help = "Applications that are accepted or running";
    scrape.gauge("apps_active", help, usage.active_apps as f64);
    scrape.gauge("containers_live", "Containers that hold resources", usage.live_containers as f64);
    let help = "Containers asked for and not yet granted";
    scrape.gauge("containers_outstanding", help, usage.outstanding as f64);
    for (name, help, amounts) in [
        ("cluster_capacity", "What the nodes offer, with memory in bytes", &cluster.capacity),
        ("cluster_allocated", "What containers hold", &usage.allocated),
        ("cluster_pending", "What outstanding containers would hold", &usage.pending),
    ] {
        let each = |it: &Resource| {
            (labels([("resource", resource_label(it))]), amount(it, amounts.get(it)))
        };
        scrape.gauges(name, help, resources.iter().map(each));
    }
}

fn add_counters(scrape: &mut Scrape, counters: &Counters) {
    let LocalityCounts { node, rack, any } = counters.grants;
    let grants = counts_by("locality", [("node", node), ("rack", rack), ("any", any)]);
    scrape.counters("grants", "Containers granted, by the locality achieved", grants);
    let completions = CompletionReason::NAMES.iter().map(|reason| {
        let count = reason.parse().ok().and_then(|reason| counters.completions.get(&reason));
        (labels([("reason", reason)]), count.copied().unwrap_or(0) as f64)
    });
    scrape.counters("completions", "Containers that have ended, by reason", completions);
    let bounds = Counters::WAITS_MS.map(|ms| ms as f64 / 1000.0).into_iter().chain([f64::INFINITY]);
    let waits = Counted {
        buckets: bounds.zip(counters.waits).collect(),
        sum: counters.waited_ms as f64 / 1000.0,
    };
    let help = "From a request's beginning to wait until each of its grants";
    scrape.add("grant_wait_seconds", help, waits);
}

fn add_queues(scrape: &mut Scrape, queues: &[QueueView], resources: &[Resource]) {
    let figures: [(&str, &str, Figure); 5] = [
        ("queue_allocated", "What a queue and those below it hold", |it| &it.allocated),
        ("queue_pending", "What its outstanding containers would hold", |it| &it.pending),
        ("queue_guaranteed", "What it is guaranteed", |it| &it.guaranteed),
        ("queue_max", "The most that it could hold", |it| &it.max),
        ("queue_fair_share", "What it would hold if the cluster were shared out afresh", |it| {
            &it.fair_share
        }),
    ];
    for (name, help, figure) in figures {
        let values = queues.iter().flat_map(|queue| {
            let amounts = figure(&queue.total);
            resources.iter().map(move |it| (in_queue(&queue.path, it), amount(it, amounts.get(it))))
        });
        scrape.gauges(name, help, values);
    }
    let mut counts = |name, help, count: fn(&QueueView) -> u64| {
        let values = queues.iter().map(|it| (labels([("queue", &it.path)]), count(it) as f64));
        scrape.gauges(name, help, values);
    };
    counts("queue_apps_active", "A queue's accepted or running applications", |it| {
        it.usage.active_apps
    });
    counts("queue_apps_queued", "Of those, the ones that a limit keeps waiting", |it| {
        it.queued_apps
    });
    counts("queue_containers_live", "Its live containers", |it| it.usage.live_containers);
    counts("queue_containers_outstanding", "Those not yet granted", |it| it.usage.outstanding);
}

fn add_totals(
    scrape: &mut Scrape,
    accounts: &BTreeMap<Account, Totals>,
    queues: &[QueueView],
    resources: &[Resource],
) {
    let mut by_queue = BTreeMap::from_iter(queues.iter().map(|it| (&*it.path, Totals::default())));
    let mut all = Totals::default();
    for ((_, path), totals) in accounts {
        all.add(totals);
        queue_and_ancestors(path)
            .for_each(|path| _ = by_queue.entry(path).and_modify(|sum| sum.add(totals)));
    }
    let help = "Applications that the cluster has ever had";
    scrape.counter("apps_submitted", help, all.apps() as f64);
    let ended = [("finished", all.finished), ("failed", all.failed), ("killed", all.killed)];
    scrape.counters("apps_ended", "Of those, the ones that have ended", counts_by("state", ended));
    let held = by_queue.iter().flat_map(|(path, totals)| {
        resources
            .iter()
            .map(move |it| (in_queue(path, it), totals.held.seconds(it) * base_units(it)))
    });
    scrape.counters("queue_resource_seconds", "What a queue has ever held, times seconds", held);
}
