//! The policy `pack`: put each container where it strands least GPU capacity, and then on the fullest node.
//!
//! A node's GPUs are stranded in two ways. A task like those seen so far may be unable to use them,
//! since what is free is in pieces too small or has no CPU or memory beside it. That is the measure
//! of Weng and others' fragmentation gradient descent (USENIX ATC 2023). Or each task may still fit,
//! while the CPU or memory will run out before the GPUs do.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use creel_common::resources::{Resources, UNIT};
use foldhash::HashMap;

use crate::nodes::Ledger;

/// The commonest sizes stand for the whole workload.
const SIZES_WEIGHED: usize = 48;
const SIZES_REMEMBERED: usize = 1024;
/// One huge ask must not drown out all the others.
const MOST_TASKS_PER_ASK: u64 = 100;
/// Counts are halved at this, so that old habits fade.
const MOST_TASKS_REMEMBERED: u64 = 100_000;

/// CPU, memory and GPU.
type Size = [u64; 3];

fn size_of(resources: &Resources) -> Size {
    let [cpu, memory, gpu, _] = resources.built_in();
    [cpu, memory, gpu]
}

/// The GPU tasks that have been asked for so far.
#[derive(Debug, Default)]
pub struct Workload {
    counts: BTreeMap<Size, u64>,
    /// With their frequencies.
    commonest: Vec<(Size, f64)>,
    /// The GPU that one unit of CPU, and one of memory, goes with on average.
    gpu_per: [f64; 2],
    /// Tasks since `commonest` was worked out, and tasks then.
    tasks: [u64; 2],
}

impl Workload {
    pub fn learn(&mut self, size: &Resources, count: u64) {
        let (size @ [.., gpu], count) = (size_of(size), count.min(MOST_TASKS_PER_ASK));
        if gpu == 0 || count == 0 {
            return;
        }
        *self.counts.entry(size).or_default() += count;
        self.tasks[0] += count;
        if self.tasks[0] >= (self.tasks[1] / 16).min(64) {
            self.summarise();
        }
    }

    fn summarise(&mut self) {
        if self.counts.len() > SIZES_REMEMBERED || self.tasks[1] > MOST_TASKS_REMEMBERED {
            self.counts.values_mut().for_each(|count| *count /= 2);
            self.counts.retain(|_, count| *count > 0);
        }
        let total = self.counts.values().sum();
        self.tasks = [0, total];
        self.commonest =
            self.counts.iter().map(|(size, count)| (*size, *count as f64 / total as f64)).collect();
        self.commonest.sort_by(|a, b| b.1.total_cmp(&a.1));
        self.commonest.truncate(SIZES_WEIGHED);
        let mean = |at: usize| {
            self.commonest.iter().map(|(size, frequency)| size[at] as f64 * frequency).sum::<f64>()
        };
        self.gpu_per = [mean(2) / mean(0), mean(2) / mean(1)];
    }

    /// In thousandths of a GPU. `gpus` is what each device has free.
    fn stranded(&self, [cpu, memory]: [u64; 2], gpus: &[u64]) -> f64 {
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

/// The least goes first.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Tightness {
    more_stranded: i64,
    free_gpu: u64,
    load: Reverse<u64>,
    /// What the device that takes a share has free.
    pub device_with: Option<u64>,
}

/// Prices one container on many nodes. Nodes in the same state are priced once.
pub struct Packer<'a> {
    workload: &'a Workload,
    size: Size,
    state: Vec<u64>,
    known: HashMap<Vec<u64>, (i64, Option<u64>)>,
}

impl<'a> Packer<'a> {
    pub fn new(workload: &'a Workload, size: &Resources) -> Self {
        Self { workload, size: size_of(size), state: Vec::new(), known: HashMap::default() }
    }

    pub fn tightness(&mut self, ledger: &Ledger) -> Tightness {
        let [cpu, memory, free_gpu] = size_of(&ledger.capacity().minus(&ledger.held().amounts));
        self.state.clear();
        self.state.extend([cpu, memory].iter().chain(ledger.free_gpus()));
        let (more_stranded, device_with) = match self.known.get(&self.state) {
            _ if free_gpu == 0 => (0, None),
            Some(known) => *known,
            None => {
                let price = self.price([cpu, memory], ledger.free_gpus());
                *self.known.entry(self.state.clone()).or_insert(price)
            }
        };
        Tightness {
            more_stranded,
            free_gpu,
            load: Reverse(ledger.held().amounts.dominant_share(ledger.capacity()).to_bits()),
            device_with,
        }
    }

    fn price(&self, [cpu, memory]: [u64; 2], gpus: &[u64]) -> (i64, Option<u64>) {
        let ([needs_cpu, needs_memory, gpu], before) =
            (self.size, self.workload.stranded([cpu, memory], gpus));
        let more = |after: &[u64]| {
            (self.workload.stranded(
                [cpu.saturating_sub(needs_cpu), memory.saturating_sub(needs_memory)],
                after,
            ) - before)
                .round() as i64
        };
        if gpu.is_multiple_of(UNIT) {
            return (more(&gpus[..gpus.len().saturating_sub((gpu / UNIT) as usize)]), None);
        }
        let devices = (0..gpus.len())
            .filter(|at| gpus[*at] >= gpu && (*at == 0 || gpus[at - 1] != gpus[*at]));
        let on_device = |at: usize| {
            let mut after = gpus.to_vec();
            after[at] -= gpu;
            (more(&after), Some(gpus[at]))
        };
        devices.map(on_device).min().unwrap_or_default()
    }
}
