//! The policy `pack`: put each container where it strands least GPU capacity, and then on the fullest node.

use std::cmp::Reverse;

use creel_common::access::Identity;
use creel_common::resources::{Resource, Resources, UNIT};
use creel_common::sharing::PlacementPolicy;
use foldhash::HashMap;
use smallvec::SmallVec;

use crate::keys::Shape;
use crate::keys::work::charge;
use crate::state::State;
use crate::state::nodes::{Ledger, Measure};
use crate::state::workload::{Size, Workload, size_of};

/// The least goes first.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct PackingScore {
    more_stranded: i64,
    free_gpu: u64,
    load: Reverse<u64>,
    /// What the device that takes a share has free.
    pub device_with: Option<u64>,
}

/// The free CPU and memory, and what each GPU has free.
type Room = SmallVec<[u64; 10]>;

/// Scores one container on many nodes. Nodes in the same state are scored once.
pub struct Packer<'a> {
    workload: &'a Workload,
    size: Size,
    state: Room,
    known: HashMap<Room, (i64, Option<u64>)>,
}

impl State {
    /// `None` if a container of `shape` is to be spread.
    ///
    /// Under `auto`, one with no GPUs is spread for as long as that strands none. Spread over the
    /// emptiest nodes regardless, such containers would undo all that packing the others gains.
    pub(super) fn workload_to_pack_by(
        &self,
        shape: &Shape,
        owner: Option<&Identity>,
    ) -> Option<&Workload> {
        let workload = self.workload.as_ref()?;
        let would_strand = || {
            let plain = Shape {
                resources: shape.resources.clone(),
                partition: shape.partition.clone(),
                ..Shape::default()
            };
            let emptiest = self.nodes.best(None, (&plain, owner), Measure::Free, |_| true);
            let mut packer = Packer::new(workload, &shape.resources);
            emptiest
                .is_some_and(|it| packer.tightness(&self.nodes[it.node].ledger).more_stranded > 0)
        };
        let is_packed = self.settings.placement == PlacementPolicy::Pack
            || shape.resources.get(&Resource::Gpu) > 0
            || workload.edition() > 0 && (!shape.hardware.prefer.is_empty() || would_strand());
        is_packed.then_some(workload)
    }
}

impl<'a> Packer<'a> {
    pub fn new(workload: &'a Workload, size: &Resources) -> Self {
        Self { workload, size: size_of(size), state: Room::new(), known: HashMap::default() }
    }

    pub fn tightness(&mut self, ledger: &Ledger) -> PackingScore {
        charge(2);
        let [cpu, memory, free_gpu] = size_of(&ledger.unheld());
        self.state.clear();
        self.state.extend([cpu, memory].iter().chain(ledger.free_gpus()).copied());
        let (more_stranded, device_with) = match self.known.get(&self.state) {
            _ if free_gpu == 0 => (0, None),
            Some(known) => *known,
            None => {
                let price = self.price([cpu, memory], ledger.free_gpus());
                *self.known.entry(self.state.clone()).or_insert(price)
            }
        };
        PackingScore {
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
            let left = [cpu.saturating_sub(needs_cpu), memory.saturating_sub(needs_memory)];
            (self.workload.stranded(left, after) - before).round() as i64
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
