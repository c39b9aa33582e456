//! What one node offers, and which parts of it are held.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;

use creel_common::resource_request::{Alignment, HardwareNeeds};
use creel_common::resources::{Assignment, Resource, Resources, UNIT};
use smallvec::SmallVec;

use super::Reserved;
use super::held::{Device, Held, numbers_of};
use crate::keys::Shape;
use crate::state::hardware::{Chooser, Fit, Machine};

type ByGpu = SmallVec<[u64; 8]>;

/// What is held is kept apart from what is offered, so that a node can return with a different
/// offer while its containers run.
#[derive(Debug, Clone)]
#[repr(C)]
pub struct Ledger {
    /// What is neither held nor reserved.
    free: Resources,
    capacity: Resources,
    reserved: Reserved,
    held: Held,
    machine: Arc<Machine>,
    /// The thousandths that each GPU has free, ascending.
    free_gpus: ByGpu,
    /// The same, in the order of the offer.
    gpus_free: ByGpu,
    /// Rises at each change to anything but plain amounts.
    edition: u64,
    last_numbers: BTreeMap<Resource, u32>,
}

impl Ledger {
    /// The most numbers from one range that a container may hold: as many as there are ports.
    const MAX_NUMBERS: u64 = 1 << 16;

    pub fn new(machine: impl Into<Arc<Machine>>) -> Self {
        let (free, held, reserved, free_gpus, gpus_free, last_numbers) = Default::default();
        let machine = machine.into();
        let (capacity, edition) = (machine.capacity.clone(), 0);
        let mut ledger = Self {
            machine,
            capacity,
            free,
            held,
            reserved,
            free_gpus,
            gpus_free,
            edition,
            last_numbers,
        };
        ledger.recount(true);
        ledger
    }

    pub fn describe(&mut self, machine: Machine) {
        self.machine = Arc::new(machine);
        self.capacity = self.machine.capacity.clone();
        self.edition += 1;
        self.recount(true);
    }

    pub fn set_reserved(&mut self, reserved: Reserved) {
        self.reserved = reserved;
        self.edition += 1;
        self.recount(false);
    }

    /// While it stays the same, so does how well a shared container fits, if its amounts do.
    pub fn edition(&self) -> u64 {
        self.edition
    }

    /// Counted afresh, since the offer may have shrunk below what is held.
    fn recount(&mut self, with_gpus: bool) {
        self.free = self.capacity().minus(&self.held.amounts.plus(&self.reserved.amounts));
        if with_gpus {
            self.gpus_free = self.gpus_free_beside(&self.held);
            self.free_gpus.clone_from(&self.gpus_free);
            self.free_gpus.sort_unstable();
        }
    }

    /// As `recount`, where only that has been taken or given back.
    fn recount_gpus_of(&mut self, assignment: Option<&Assignment>) {
        self.recount(false);
        let Some(members) = assignment.and_then(|it| it.members.get(&Resource::Gpu)) else {
            return;
        };
        for changed in members.iter().map(Device::of) {
            let gpus = self.machine.gpu_names.iter().zip(&mut self.gpus_free);
            for (gpu, free) in gpus.filter(|(gpu, _)| gpu.is(&changed)) {
                *free = UNIT.saturating_sub(self.held.share_of(&Resource::Gpu, gpu));
            }
        }
        self.free_gpus.clone_from(&self.gpus_free);
        self.free_gpus.sort_unstable();
    }

    fn gpus_free_beside(&self, held: &Held) -> ByGpu {
        let free = |gpu| UNIT.saturating_sub(held.share_of(&Resource::Gpu, gpu));
        self.machine.gpu_names.iter().map(free).collect()
    }

    /// The same offer, with nothing held or reserved.
    pub fn emptied(&self) -> Self {
        Self::new(self.machine.clone())
    }

    pub fn machine(&self) -> &Machine {
        &self.machine
    }

    pub fn reserved(&self) -> &Resources {
        &self.reserved.amounts
    }

    pub fn capacity(&self) -> &Resources {
        &self.capacity
    }

    pub fn free(&self) -> &Resources {
        &self.free
    }

    /// What is free or only reserved.
    pub fn unheld(&self) -> Resources {
        self.capacity.minus(&self.held.amounts)
    }

    pub fn free_gpus(&self) -> &[u64] {
        &self.free_gpus
    }

    pub fn held(&self) -> &Held {
        &self.held
    }

    /// Whether `shape` would fit if the node were empty.
    pub fn could_hold(&self, shape: &Shape) -> bool {
        self.is_large_enough(&shape.resources)
            && (self.judge_as_whole(&shape.hardware))
                .unwrap_or_else(|| self.fit_over(&Held::default(), shape, None).is_some())
    }

    /// Whether the node meets `hardware`, if that does not depend on which of its parts are taken.
    fn judge_as_whole(&self, hardware: &HardwareNeeds) -> Option<bool> {
        match &hardware.constraint {
            _ if hardware.need_layout() => None,
            Some(constraint) => self.machine.meets_as_whole(constraint),
            None => Some(true),
        }
    }

    pub fn is_large_enough(&self, size: &Resources) -> bool {
        self.capacity().holds(size) && self.divides(size)
    }

    /// Whether `shape` fits now.
    pub fn has_room(&self, shape: &Shape) -> bool {
        self.free.holds(&shape.resources) && self.has_parts(&self.reserved, shape)
    }

    /// Whether `shape` would fit now if only `reserved` were reserved.
    pub fn has_room_beside(&self, reserved: &Reserved, shape: &Shape) -> bool {
        self.capacity().minus(&self.held.amounts.plus(&reserved.amounts)).holds(&shape.resources)
            && self.has_parts(reserved, shape)
    }

    /// What is held, with the parts that are reserved as if they were too.
    fn taken_with(&self, reserved: &Reserved) -> Cow<'_, Held> {
        let mut taken = Cow::Borrowed(&self.held);
        for (size, parts) in &reserved.parts {
            taken.to_mut().add(size, Some(parts));
        }
        taken
    }

    /// Free ranges are never fewer than the amounts say, but free shares and threads may be scattered.
    fn has_parts(&self, reserved: &Reserved, shape: &Shape) -> bool {
        self.has_parts_if(reserved, shape, |taken| self.fit_over(taken, shape, None).is_some())
    }

    /// `None` without room. With it, the fit, if telling that took one.
    pub fn fit_if_room(&self, shape: &Shape, device_with: Option<u64>) -> Option<Option<Fit>> {
        let mut fit = None;
        let has_room = self.free.holds(&shape.resources)
            && self.has_parts_if(&self.reserved, shape, |taken| {
                fit = self.fit_over(taken, shape, device_with);
                fit.is_some()
            });
        has_room.then_some(fit)
    }

    fn has_parts_if(
        &self,
        reserved: &Reserved,
        shape: &Shape,
        fits: impl FnOnce(&Held) -> bool,
    ) -> bool {
        let as_whole = self.judge_as_whole(&shape.hardware);
        let is_simple =
            shape.resources.is_basic() && reserved.parts.is_empty() && self.held.threads() == 0;
        if let Some(meets) = as_whole.filter(|meets| !meets || is_simple) {
            return meets;
        }
        let taken = self.taken_with(reserved);
        let (size, gpu) = (&shape.resources, shape.resources.get(&Resource::Gpu));
        let has_gpus = self.free_gpus.iter().filter(|free| **free >= gpu.min(UNIT)).count() as u64
            >= gpu.div_ceil(UNIT);
        let has_thread = taken.threads() == 0
            || taken.threads() < self.machine.threads
            || size.get(&Resource::Cpu) == 0;
        let mut sets = self.machine.description.offer.sets.keys();
        let has_other_sets = sets.any(|it| *it != Resource::Gpu && size.get(it) > 0);
        self.divides(size)
            && has_gpus
            && has_thread
            && (as_whole.is_some() && !has_other_sets && reserved.parts.is_empty() || fits(&taken))
    }

    /// Ranges are given out in whole numbers, and sets in whole members or a share of one.
    fn divides(&self, need: &Resources) -> bool {
        if need.is_basic() {
            return true;
        }
        let offer = &self.machine.description.offer;
        let is_whole = |resource: &Resource| need.get(resource).is_multiple_of(resource.scale());
        let is_few =
            |resource: &Resource| need.get(resource) / resource.scale() <= Self::MAX_NUMBERS;
        offer.ranges.keys().all(|resource| is_whole(resource) && is_few(resource))
            && offer.sets.keys().all(|resource| is_whole(resource) || need.get(resource) < UNIT)
    }

    /// For a share of a GPU, `device_with` prefers the device that has that much free.
    pub fn fit(&self, shape: &Shape, device_with: Option<u64>) -> Option<Fit> {
        self.fit_over(&self.taken_with(&self.reserved), shape, device_with)
    }

    fn fit_over(&self, held: &Held, shape: &Shape, device_with: Option<u64>) -> Option<Fit> {
        let others = (!std::ptr::eq(held, &self.held)).then(|| self.gpus_free_beside(held));
        Chooser {
            gpus_free: others.as_ref().unwrap_or(&self.gpus_free),
            machine: &self.machine,
            held,
            thread_loads: &held.thread_loads(),
            last_numbers: &self.last_numbers,
            size: &shape.resources,
            hardware: &shape.hardware,
            device_with,
        }
        .fit()
    }

    /// The particular things for a `shape` that has room. `None` if it is all scalars, anywhere on the node.
    pub fn choose(&self, shape: &Shape, device_with: Option<u64>) -> Option<Assignment> {
        if shape.resources.is_basic()
            && self.judge_as_whole(&shape.hardware).is_some()
            && shape.hardware.prefer.is_empty()
            && shape.hardware.numa(&shape.resources) == Alignment::Ignore
        {
            return None;
        }
        self.fit(shape, device_with)
            .map(|fit| fit.assignment)
            .filter(|assignment| *assignment != Assignment::default())
    }

    pub fn take(&mut self, amounts: &Resources, assignment: Option<&Assignment>) {
        self.held.add(amounts, assignment);
        self.edition += u64::from(assignment.is_some());
        if let Some(assignment) = assignment {
            self.last_numbers.extend(numbers_of(assignment));
        }
        self.recount_gpus_of(assignment);
    }

    pub fn give_back(&mut self, amounts: &Resources, assignment: Option<&Assignment>) {
        self.held.remove(amounts, assignment);
        self.edition += u64::from(assignment.is_some());
        self.recount_gpus_of(assignment);
    }
}

#[cfg(test)]
mod tests {
    use creel_common::node::NodeDescription;

    use super::*;

    fn described(offered: &str) -> Machine {
        let mut description: NodeDescription =
            serde_json::from_str(r#"{"name": "a", "address": "a", "port": 1, "offer": {}}"#)
                .unwrap();
        description.offer.override_with(offered).unwrap();
        Machine::new(description.into(), &mut Default::default())
    }

    fn ledger(offered: &str) -> Ledger {
        Ledger::new(described(offered))
    }

    fn need(json: &str) -> Shape {
        Shape { resources: serde_json::from_str(json).unwrap(), ..Shape::default() }
    }

    fn take(ledger: &mut Ledger, need: &Shape) -> Assignment {
        assert!(ledger.has_room(need));
        let assignment = ledger.choose(need, None).unwrap();
        ledger.take(&need.resources, Some(&assignment));
        assignment
    }

    #[test]
    fn ports_rotate_and_are_never_held_twice() {
        let mut ledger = ledger("ports:[10-12,20-21]");
        let two = need(r#"{"ports": 2}"#);
        let first = take(&mut ledger, &two);
        assert_eq!(first.ports(), [10, 11]);
        assert_eq!(take(&mut ledger, &two).ports(), [12, 20]);
        assert!(!ledger.has_room(&two));
        ledger.give_back(&two.resources, Some(&first));
        assert_eq!(take(&mut ledger, &two).ports(), [21, 10]);
    }

    #[test]
    fn shares_of_a_member_do_not_add_up_across_members() {
        let mut ledger = ledger("gpus:{a,b}");
        let mut member =
            |json| take(&mut ledger, &need(json)).members[&Resource::Gpu][0].name.to_string();
        assert_eq!(member(r#"{"gpu": 0.5}"#), "a");
        assert_eq!(member(r#"{"gpu": 0.6}"#), "b");
        assert_eq!(member(r#"{"gpu": 0.1}"#), "b");
        assert_eq!(ledger.free(), &need(r#"{"gpu": 0.8}"#).resources);
        assert!(!ledger.has_room(&need(r#"{"gpu": 0.6}"#)));
        assert!(ledger.could_hold(&need(r#"{"gpu": 2}"#)));
    }

    #[test]
    fn a_smaller_offer_frees_nothing_that_is_gone() {
        let mut ledger = ledger("cpu:4");
        let two = need(r#"{"cpu": 2}"#);
        ledger.take(&two.resources, None);
        ledger.take(&two.resources, None);
        ledger.describe(described("cpu:2"));
        ledger.give_back(&two.resources, None);
        assert!(!ledger.has_room(&need(r#"{"cpu": 1}"#)));
    }
}
