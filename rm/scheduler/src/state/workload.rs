//! What the policy `pack` has learnt of the GPU tasks asked for, and how much GPU a node strands for them.
//!
//! A node's GPUs are stranded in two ways. A task like those seen so far may be unable to use them,
//! since what is free is in pieces too small or has no CPU or memory beside it. That is the measure
//! of Weng and others' fragmentation gradient descent (USENIX ATC 2023). Or each task may still fit,
//! while the CPU or memory will run out before the GPUs do.

use std::collections::BTreeMap;

use creel_common::resources::{Resources, UNIT};

use crate::keys::work::charge;

/// The commonest sizes stand for the whole workload.
const SIZES_WEIGHED: usize = 48;
const SIZES_REMEMBERED: usize = 1024;
/// One huge ask must not drown out all the others.
const MOST_TASKS_PER_ASK: u64 = 100;
/// Counts are halved at this, so that old habits fade.
const MOST_TASKS_REMEMBERED: u64 = 100_000;

/// The commonest sizes are worked out again once their frequencies have moved this much in all.
const LEAST_DRIFT: f64 = 0.02;

/// CPU, memory and GPU.
pub type Size = [u64; 3];

pub fn size_of(resources: &Resources) -> Size {
    let [cpu, memory, gpu, _] = resources.built_in();
    [cpu, memory, gpu]
}

/// The GPU tasks that have been asked for so far.
#[derive(Debug, Clone, Default)]
pub struct Workload {
    counts: BTreeMap<Size, u64>,
    /// With their frequencies.
    commonest: Vec<(Size, f64)>,
    /// The GPU that one unit of CPU, and one of memory, goes with on average.
    gpu_per: [f64; 2],
    /// Tasks since `commonest` was worked out, and tasks then.
    tasks: [u64; 2],
    edition: u64,
}

impl Workload {
    pub fn learn(&mut self, size: &Resources, count: u64) {
        let (size @ [.., gpu], count) = (size_of(size), count.min(MOST_TASKS_PER_ASK));
        if gpu == 0 || count == 0 {
            return;
        }
        *self.counts.entry(size).or_default() += count;
        self.tasks[0] += count;
        // Ever more rarely, since every node must then be priced again.
        if self.tasks[0] >= self.tasks[1] / 16 {
            self.summarise();
        }
    }

    /// Rises whenever [`Self::stranded`] may give other answers.
    pub fn edition(&self) -> u64 {
        self.edition
    }

    fn summarise(&mut self) {
        if self.counts.len() > SIZES_REMEMBERED || self.tasks[1] > MOST_TASKS_REMEMBERED {
            self.counts.values_mut().for_each(|count| *count /= 2);
            self.counts.retain(|_, count| *count > 0);
        }
        let total = self.counts.values().sum();
        self.tasks = [0, total];
        let frequency = |count: u64| count as f64 / total as f64;
        // Every node would be priced again, for a mix that is much the same.
        let drift = |(size, before): &(Size, f64)| {
            self.counts.get(size).map_or(*before, |count| (frequency(*count) - before).abs())
        };
        if !self.commonest.is_empty() && self.commonest.iter().map(drift).sum::<f64>() < LEAST_DRIFT
        {
            return;
        }
        self.commonest =
            self.counts.iter().map(|(size, count)| (*size, frequency(*count))).collect();
        self.commonest.sort_by(|a, b| b.1.total_cmp(&a.1));
        self.commonest.truncate(SIZES_WEIGHED);
        self.edition += 1;
        let mean = |at: usize| {
            self.commonest.iter().map(|(size, frequency)| size[at] as f64 * frequency).sum::<f64>()
        };
        self.gpu_per = [mean(2) / mean(0), mean(2) / mean(1)];
    }

    /// In thousandths of a GPU. `gpus` is what each device has free.
    pub fn stranded(&self, [cpu, memory]: [u64; 2], gpus: &[u64]) -> f64 {
        charge(1 + self.commonest.len() / 4);
        let free: u64 = gpus.iter().sum();
        let unusable = |[needs_cpu, needs_memory, gpu]: Size| {
            let usable: u64 = gpus.iter().filter(|free| **free >= gpu.min(UNIT)).sum();
            if needs_cpu <= cpu && needs_memory <= memory && gpu <= usable {
                free - usable
            } else {
                free
            }
        };
        let in_pieces: f64 =
            self.commonest.iter().map(|(size, frequency)| frequency * unusable(*size) as f64).sum();
        // `min` passes over the NaN of a resource that no task uses.
        let fed =
            (cpu as f64 * self.gpu_per[0]).min(memory as f64 * self.gpu_per[1]).min(free as f64);
        in_pieces + free as f64 - if self.commonest.is_empty() { free as f64 } else { fed }
    }
}
