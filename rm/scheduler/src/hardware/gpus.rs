//! Chooses GPUs that are linked to each other, and near to free cores.
//!
//! A set is grown from each GPU in turn, so no subsets are enumerated.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use creel_common::resource_request::Alignment;
use creel_common::resources::{Resource, UNIT};

use super::Chooser;
use super::machine::Link;
use super::selection::Selection;
use crate::nodes::Held;

#[derive(Debug, Default)]
pub(super) struct Gpus {
    pub members: Vec<usize>,
    /// The domains that they are near.
    pub home: Vec<usize>,
    /// The weakest of the links that join them, if they are joined.
    pub link: Option<Link>,
    /// They are on more domains than they would be if the node were empty.
    pub is_scattered: bool,
}

impl Chooser<'_> {
    pub(super) fn gpus(&self, selection: &Selection<'_>) -> Option<Gpus> {
        if self.size.get(&Resource::Gpu) == 0 {
            return Some(Gpus::default());
        }
        let mut gpus = self.best_gpus(selection)?;
        if gpus.home.len() > 1
            && gpus.members.len() > 1
            && self.wishes.numa(self.size) != Alignment::Ignore
        {
            let if_empty = Chooser { held: &Held::default(), ..*self }.best_gpus(selection);
            gpus.is_scattered = if_empty.is_some_and(|best| best.home.len() < gpus.home.len());
        }
        Some(gpus)
    }

    fn best_gpus(&self, selection: &Selection<'_>) -> Option<Gpus> {
        let (open, amount) =
            (self.open_members(&Resource::Gpu, selection), self.size.get(&Resource::Gpu));
        let first = open.get(..amount.div_ceil(UNIT) as usize)?;
        if self.machine.gpu_homes.is_empty() {
            return Some(Gpus { members: first.to_vec(), ..Gpus::default() });
        }
        let (numa, gpu_link) = (self.wishes.numa(self.size), self.wishes.gpu_link(self.size));
        let mut seen = BTreeSet::new();
        let grown = open.iter().flat_map(|seed| {
            [true, false]
                .map(|links_first| self.grow(*seed, first.len(), &open, links_first, selection))
        });
        grown
            .filter(|members| seen.insert(members.clone()))
            .map(|members| self.describe(members))
            .min_by_key(|gpus| {
                let spills = numa != Alignment::Ignore
                    && self.cpus(&gpus.home, selection).is_none_or(|cpus| cpus.spills);
                let domains = if numa == Alignment::Ignore { 0 } else { gpus.home.len() };
                let strength =
                    gpus.link.filter(|_| gpu_link != Alignment::Ignore).map(|link| link.strength);
                let breaks = (
                    gpu_link == Alignment::Require && strength.is_none(),
                    numa == Alignment::Require && spills,
                );
                let scores = gpus
                    .members
                    .iter()
                    .map(|at| selection.scores_of_part(&Resource::Gpu, *at))
                    .min();
                // Taking from where least is left keeps larger groups whole.
                let left_nearby = open
                    .iter()
                    .filter(|other| {
                        amount >= UNIT && gpus.members.iter().any(|at| self.are_near(*at, **other))
                    })
                    .count();
                (breaks, Reverse(scores), Reverse(strength), spills, domains, left_nearby)
            })
    }

    fn share_a_domain(&self, a: usize, b: usize) -> bool {
        self.machine.gpu_homes[a].iter().any(|domain| self.machine.gpu_homes[b].contains(domain))
    }

    fn are_near(&self, a: usize, b: usize) -> bool {
        a == b || self.machine.link(a, b).is_some() || self.share_a_domain(a, b)
    }

    fn grow(
        &self,
        seed: usize,
        count: usize,
        open: &[usize],
        links_first: bool,
        selection: &Selection<'_>,
    ) -> Vec<usize> {
        let mut members = vec![seed];
        while members.len() < count {
            let next =
                open.iter().copied().filter(|at| !members.contains(at)).min_by_key(|other| {
                    let links = || members.iter().map(|at| self.machine.link(*at, *other));
                    let is_local = members.iter().any(|at| self.share_a_domain(*at, *other));
                    Reverse((
                        !links_first && is_local,
                        links().max().flatten().is_some(),
                        selection.scores_of_part(&Resource::Gpu, *other),
                        links().min(),
                        links().max(),
                        is_local,
                    ))
                });
            members.extend(next);
        }
        members.sort_unstable();
        members
    }

    fn describe(&self, members: Vec<usize>) -> Gpus {
        let home: BTreeSet<usize> =
            members.iter().flat_map(|at| &self.machine.gpu_homes[*at]).copied().collect();
        let pairs = members
            .iter()
            .enumerate()
            .flat_map(|(at, a)| members[at + 1..].iter().map(|b| self.machine.link(*a, *b)));
        let mut reached = Vec::from_iter(members.first().copied());
        while let Some(next) = members.iter().find(|at| {
            !reached.contains(at)
                && reached.iter().any(|other| self.machine.link(**at, *other).is_some())
        }) {
            reached.push(*next);
        }
        // Those joined only through each other count as linked, and rank below any that are joined directly.
        let indirect = || pairs.clone().flatten().min().map(|link| Link { strength: 1, ..link });
        let link = pairs
            .clone()
            .min()
            .flatten()
            .or_else(indirect)
            .filter(|_| reached.len() == members.len());
        Gpus { home: home.into_iter().collect(), link, is_scattered: false, members }
    }
}
