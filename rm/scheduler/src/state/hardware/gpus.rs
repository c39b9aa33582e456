//! Chooses GPUs that are linked to each other, and near to free cores.
//!
//! A set is grown from each GPU in turn, so no subsets are enumerated.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use creel_common::resource_request::Alignment;
use creel_common::resources::{Resource, UNIT};
use smallvec::{SmallVec, smallvec};

use super::Chooser;
use super::cpus::ByDomain;
use super::machine::Link;
use super::selection::{Scores, Selection};
use crate::state::nodes::Held;

type ByGpu<T> = SmallVec<[T; 8]>;

#[derive(Debug, Default)]
pub(super) struct Gpus {
    pub members: ByGpu<usize>,
    /// The domains that they are near.
    pub home: ByDomain<usize>,
    /// The weakest of the links that join them, if they are joined.
    pub link: Option<Link>,
    /// They are on more domains than they would be if the node were empty.
    pub is_scattered: bool,
}

/// A GPU that may join a growing set, and how it stands to the members.
struct Candidate {
    at: usize,
    weakest: Option<Link>,
    strongest: Option<Link>,
    is_local: bool,
}

impl Chooser<'_> {
    pub(super) fn gpus(&self, selection: &Selection<'_>) -> Option<Gpus> {
        if self.size.get(&Resource::Gpu) == 0 {
            return Some(Gpus::default());
        }
        let gpus = self.best_gpus(selection, None)?;
        if gpus.home.len() < 2
            || gpus.members.len() < 2
            || self.hardware.numa(self.size) == Alignment::Ignore
        {
            return Some(gpus);
        }
        let gpus_free = &vec![UNIT; self.gpus_free.len()];
        let empty =
            Chooser { held: &Held::default(), gpus_free, thread_loads: &BTreeMap::new(), ..*self };
        let fewest = empty.best_gpus(selection, None).map_or(usize::MAX, |best| best.home.len());
        let is_required =
            gpus.home.len() > fewest && self.hardware.numa == Some(Alignment::Require);
        let gpus = if is_required { self.best_gpus(selection, Some(fewest))? } else { gpus };
        Some(Gpus { is_scattered: gpus.home.len() > fewest, ..gpus })
    }

    /// Sets that are on more than `most_domains` come last.
    fn best_gpus(&self, selection: &Selection<'_>, most_domains: Option<usize>) -> Option<Gpus> {
        let (open, amount) =
            (self.open_members(&Resource::Gpu, selection), self.size.get(&Resource::Gpu));
        let first = open.get(..amount.div_ceil(UNIT) as usize)?;
        if self.machine.gpu_homes.is_empty() {
            return Some(Gpus { members: first.into(), ..Gpus::default() });
        }
        if first.len() == open.len() {
            return Some(self.describe(first.into()));
        }
        let (numa, gpu_link) = (self.hardware.numa(self.size), self.hardware.gpu_link(self.size));
        let (scores, mut spilling) =
            (selection.gpu_scores(), ByDomain::<(ByDomain<usize>, bool)>::new());
        // A set is told by a bit for each member, since no more than 64 GPUs are ever aligned.
        let (mut seen, all) = (SmallVec::<[u64; 16]>::new(), bits(&open));
        let orders = if first.len() > 1 { &[true, false][..] } else { &[true] };
        let grown = open.iter().flat_map(|seed| {
            orders
                .iter()
                .map(|links_first| self.grow(*seed, first.len(), &open, *links_first, scores))
        });
        grown
            .filter(|members| {
                let is_new = !seen.contains(&bits(members));
                seen.extend(is_new.then(|| bits(members)));
                is_new
            })
            .map(|members| self.describe(members))
            .min_by_key(|gpus| {
                let known = spilling.iter().find(|(home, _)| *home == gpus.home).map(|it| it.1);
                let spills = numa != Alignment::Ignore
                    && known.unwrap_or_else(|| {
                        let spills = self.cpus(&gpus.home, selection).is_none_or(|it| it.spills);
                        spilling.push((gpus.home.clone(), spills));
                        spills
                    });
                let domains = if numa == Alignment::Ignore { 0 } else { gpus.home.len() };
                let strength =
                    gpus.link.filter(|_| gpu_link != Alignment::Ignore).map(|link| link.strength);
                let breaks = (
                    gpu_link == Alignment::Require && strength.is_none(),
                    numa == Alignment::Require && spills
                        || most_domains.is_some_and(|most| domains > most),
                );
                let scores = gpus.members.iter().map(|at| &scores[*at]).min();
                // Taking from where least is left keeps larger groups whole.
                let near = gpus.members.iter().fold(0, |near, at| near | self.machine.near[*at]);
                let left_nearby = if amount >= UNIT { (near & all).count_ones() } else { 0 };
                (breaks, Reverse(scores), Reverse(strength), spills, domains, left_nearby)
            })
    }

    fn grow(
        &self,
        seed: usize,
        count: usize,
        open: &[usize],
        links_first: bool,
        scores: &[Scores],
    ) -> ByGpu<usize> {
        let others = open.iter().filter(|at| **at != seed).take_while(|_| count > 1);
        let mut candidates = ByGpu::from_iter(others.map(|at| {
            let link = self.machine.link(seed, *at);
            Candidate {
                at: *at,
                weakest: link,
                strongest: link,
                is_local: self.machine.share_a_domain(seed, *at),
            }
        }));
        let mut members: ByGpu<usize> = smallvec![seed];
        while members.len() < count {
            let merit = |it: &Candidate| {
                (
                    !links_first && it.is_local,
                    it.strongest.is_some(),
                    &scores[it.at],
                    it.weakest,
                    it.strongest,
                    it.is_local,
                )
            };
            let Some(best) =
                (0..candidates.len()).min_by_key(|at| Reverse(merit(&candidates[*at])))
            else {
                break;
            };
            let joined = candidates.remove(best).at;
            members.push(joined);
            for other in candidates.iter_mut().take_while(|_| members.len() < count) {
                let link = self.machine.link(joined, other.at);
                (other.weakest, other.strongest) =
                    (other.weakest.min(link), other.strongest.max(link));
                other.is_local = other.is_local || self.machine.share_a_domain(joined, other.at);
            }
        }
        members.sort_unstable();
        members
    }

    fn describe(&self, mut members: ByGpu<usize>) -> Gpus {
        members.sort_unstable();
        let mut home: ByDomain<usize> =
            members.iter().flat_map(|at| &self.machine.gpu_homes[*at]).copied().collect();
        home.sort_unstable();
        home.dedup();
        let pairs = members
            .iter()
            .enumerate()
            .flat_map(|(at, a)| members[at + 1..].iter().map(|b| self.machine.link(*a, *b)));
        // Those joined only through each other count as linked, and rank below any that are joined directly.
        let indirect = || pairs.clone().flatten().min().filter(|_| self.are_joined(&members));
        let direct = pairs.clone().min().flatten();
        let link = direct.or_else(|| indirect().map(|link| Link { strength: 1, ..link }));
        Gpus { home, link, is_scattered: false, members }
    }

    fn are_joined(&self, members: &[usize]) -> bool {
        let mut unreached = members.to_vec();
        let mut reached = Vec::from_iter(unreached.pop());
        while let Some(from) = reached.pop() {
            reached.extend(unreached.extract_if(.., |to| self.machine.link(from, *to).is_some()));
        }
        unreached.is_empty()
    }
}

fn bits(gpus: &[usize]) -> u64 {
    gpus.iter().fold(0, |bits, at| bits | 1 << at)
}
