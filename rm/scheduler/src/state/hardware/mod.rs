//! Chooses a container's cores, NUMA memory, GPUs and other parts together, on one node.

mod cpus;
mod gpus;
mod machine;
mod selection;

use std::cmp::Reverse;
use std::collections::BTreeMap;

use creel_common::resource_request::{Alignment, HardwareNeeds};
use creel_common::resources::{Assignment, Member, Resource, Resources, UNIT};

pub use machine::{Layout, Machine};
pub use selection::steps_to_evaluate;

use crate::keys::work::charge;
use crate::state::nodes::{Device, Held};
use selection::{Scores, Selection};

/// How well a choice meets a request's preferences. The least is best.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct FitScore {
    scores: Reverse<Scores>,
    /// Of `numa` and `gpu_link`.
    pub misses: u8,
    link_strength: Reverse<u64>,
}

#[derive(Debug)]
pub struct Fit {
    pub assignment: Assignment,
    pub merit: FitScore,
}

/// One container against one node, whose amounts are known to be enough.
pub struct Chooser<'a> {
    pub machine: &'a Machine,
    pub held: &'a Held,
    /// The thousandths that each GPU has free, in the order of the offer.
    pub gpus_free: &'a [u64],
    /// As `held` gives them.
    pub thread_loads: &'a BTreeMap<u32, u64>,
    /// The number of each range that was given out last.
    pub last_numbers: &'a BTreeMap<Resource, u32>,
    pub size: &'a Resources,
    pub hardware: &'a HardwareNeeds,
    /// For a share of a GPU: how much the device to use has free, if that matters.
    pub device_with: Option<u64>,
}

impl Chooser<'_> {
    /// `None` if something that it requires cannot be had.
    pub fn fit(&self) -> Option<Fit> {
        const STEPS_PER_FIT: usize = 24;
        charge(STEPS_PER_FIT + self.machine.threads / 4 + self.machine.gpu_homes.len().pow(2) / 4);
        let (offer, selection) =
            (&self.machine.description.offer, self.machine.select(self.hardware)?);
        let (mut assignment, mut picks) = (Assignment::default(), BTreeMap::new());
        for (resource, ranges) in
            offer.ranges.iter().filter(|(resource, _)| self.size.get(resource) > 0)
        {
            let (numbers, parts) = self.numbers(resource, ranges, &selection)?;
            assignment.numbers.insert(resource.clone(), numbers);
            picks.insert(resource.clone(), parts);
        }
        for resource in offer
            .sets
            .keys()
            .filter(|resource| self.size.get(resource) > 0 && **resource != Resource::Gpu)
        {
            let count = self.size.get(resource).div_ceil(UNIT) as usize;
            picks.insert(
                resource.clone(),
                self.open_members(resource, &selection).get(..count)?.to_vec(),
            );
        }
        let gpus = self.gpus(&selection)?;
        let cpus = self.cpus(&gpus.home, &selection)?;
        picks.extend([(Resource::Gpu, gpus.members.to_vec()), (Resource::Cpu, cpus.parts)]);
        for (resource, members) in
            offer.sets.iter().filter(|(resource, _)| self.size.get(resource) > 0)
        {
            let member = |at: &usize| Member {
                name: members[*at].name.clone(),
                labels: self.machine.parts[resource][*at].labels.clone(),
            };
            assignment
                .members
                .insert(resource.clone(), picks[resource].iter().map(member).collect());
        }

        let numa = self.hardware.numa(self.size);
        let is_unknown = self.machine.domains.is_empty() && self.hardware.numa.is_some();
        let wants = [
            ("numa", numa, cpus.spills || gpus.is_scattered || is_unknown),
            ("gpu_link", self.hardware.gpu_link(self.size), gpus.link.is_none()),
        ];
        for (name, alignment, _) in wants
            .into_iter()
            .filter(|(_, alignment, is_missed)| *is_missed && *alignment != Alignment::Ignore)
        {
            assignment
                .missed
                .push(Some(name).filter(|_| alignment != Alignment::Require)?.to_owned());
        }
        let merit = FitScore {
            scores: Reverse(selection.scores_of(&picks)),
            misses: assignment.missed.len() as u8,
            link_strength: Reverse(gpus.link.map_or(0, |link| link.strength)),
        };
        let unmet =
            self.hardware.prefer.iter().zip(&merit.scores.0).filter(|(_, score)| score.is_none());
        assignment.missed.extend(unmet.map(|(preference, _)| preference.to_string()));
        assignment.is_bound = numa != Alignment::Ignore && !cpus.domains.is_empty();
        (assignment.cpus, assignment.domains, assignment.is_exclusive) =
            (cpus.threads, cpus.domains, self.hardware.exclusive_cpus);
        assignment.gpu_link = gpus.link.map(|link| link.kind);
        Some(Fit { assignment, merit })
    }

    /// Free numbers of a range, and the parts that they are from.
    fn numbers(
        &self,
        resource: &Resource,
        offered: &[[u32; 2]],
        selection: &Selection<'_>,
    ) -> Option<(Vec<u32>, Vec<usize>)> {
        let count = (self.size.get(resource) / resource.scale()) as usize;
        charge(count / 4);
        // Starting after the last one leaves a closed port time to drain.
        let start = self
            .last_numbers
            .get(resource)
            .map_or(u32::from(*resource == Resource::Ports), |last| last.saturating_add(1));
        let free_in = |ranges: &[[u32; 2]], count| {
            let from_start = ranges.iter().flat_map(|[first, last]| start.max(*first)..=*last);
            let before_start = ranges
                .iter()
                .flat_map(|[first, last]| *first..=*last)
                .take_while(|number| *number < start);
            let is_free = |number: &u32| !self.held.has_number(resource, *number);
            Vec::from_iter(from_start.chain(before_start).filter(is_free).take(count))
        };
        let (mut numbers, mut used) = (Vec::new(), Vec::new());
        match selection.is_about(resource) {
            false => numbers = free_in(offered, count),
            true => {
                for at in selection.best_first(resource) {
                    let found =
                        free_in(&self.machine.parts[resource][at].numbers, count - numbers.len());
                    used.extend(found.first().map(|_| at));
                    numbers.extend(found);
                }
            }
        }
        (numbers.len() == count).then_some((numbers, used))
    }

    /// The members of a set that it could have, best first. A share goes to the fullest, which keeps others whole.
    fn open_members(&self, resource: &Resource, selection: &Selection<'_>) -> Vec<usize> {
        let each = self.size.get(resource).min(UNIT);
        let free = |at: &usize| match resource {
            Resource::Gpu => self.gpus_free[*at],
            _ => {
                let member = &self.machine.description.offer.sets[resource][*at];
                UNIT.saturating_sub(self.held.share_of(resource, &Device::of(member)))
            }
        };
        let mut open = selection.best_first(resource);
        open.retain(|at| free(at) >= each);
        if each < UNIT {
            open.sort_by_cached_key(|at| {
                (
                    Reverse(selection.scores_of_part(resource, *at)),
                    Some(free(at)) != self.device_with,
                    free(at),
                )
            });
        }
        open
    }
}
