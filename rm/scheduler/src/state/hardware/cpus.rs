//! Chooses the NUMA domains for a container's CPU and memory, and the threads that it is pinned to.

use std::cmp::Reverse;

use creel_common::resource_request::Alignment;
use creel_common::resources::{DomainShare, Resource, UNIT};
use smallvec::SmallVec;

use super::Chooser;
use super::machine::{Core, Domain, Thread};
use super::selection::{Scores, Selection};

pub(super) type ByDomain<T> = SmallVec<[T; 4]>;

#[derive(Debug, Default)]
pub(super) struct Cpus {
    pub threads: Vec<u32>,
    /// The parts of `cpu` that those are from.
    pub parts: Vec<usize>,
    pub domains: Vec<DomainShare>,
    /// It needs more than one domain, or than those of its GPUs.
    pub spills: bool,
}

/// What one domain has free for this container.
struct Room<'a> {
    domain: &'a Domain,
    cpu: u64,
    memory: u64,
}

impl Chooser<'_> {
    /// `home` is the domains of its GPUs, if it has any.
    pub(super) fn cpus(&self, home: &[usize], selection: &Selection<'_>) -> Option<Cpus> {
        // A shared container gets what it prefers only by being confined to it.
        let favourites =
            selection.best_only(&Resource::Cpu).filter(|_| !self.hardware.exclusive_cpus);
        let confined = favourites.and_then(|favourites| self.cpus_among(home, &favourites));
        confined
            .filter(|cpus| !cpus.spills || self.hardware.numa(self.size) == Alignment::Ignore)
            .or_else(|| self.cpus_among(home, selection))
    }

    fn cpus_among(&self, home: &[usize], selection: &Selection<'_>) -> Option<Cpus> {
        let (is_exclusive, is_bound) =
            (self.hardware.exclusive_cpus, self.hardware.numa(self.size) != Alignment::Ignore);
        let is_choosy = !selection.has_all(&Resource::Cpu);
        let (cpu, memory) = (
            self.size.get(&Resource::Cpu),
            if is_bound { self.size.get(&Resource::Memory) } else { 0 },
        );
        if !is_exclusive && (self.machine.domains.is_empty() || !is_bound && !is_choosy) {
            return Some(Cpus::default());
        }
        let rooms = self.rooms(home, (cpu, memory), is_choosy, selection);
        let near = home.len().max(1);
        let step = if is_exclusive { UNIT } else { 1 };
        let cpus = divide(cpu, rooms.iter().map(|room| room.cpu), near, step)?;
        let memories = divide(memory, rooms.iter().map(|room| room.memory), near, 1)?;

        let (mut chosen, mut threads) = (Cpus::default(), Vec::new());
        for (at, room) in rooms.iter().enumerate() {
            let is_used = at < near || cpus[at] > 0 || memories[at] > 0;
            chosen.spills |= is_used && at >= near;
            if is_used && (is_bound || is_exclusive) {
                chosen.domains.push(DomainShare {
                    numa_node: room.domain.numa_node,
                    cpu: cpus[at],
                    memory: memories[at],
                });
            }
            if is_exclusive {
                let count = (cpus[at] / UNIT) as usize;
                threads.extend(self.own_threads(room.domain, count, selection));
            } else if is_choosy && (is_used || !is_bound) {
                let all = room.domain.cores.iter().flat_map(|core| &core.threads);
                threads.extend(all.filter(|thread| selection.has(&Resource::Cpu, thread.part)));
            }
        }
        // A node may offer more CPUs than it has threads, and those that share must keep one.
        let is_last = is_exclusive && self.held.threads() + threads.len() == self.machine.threads;
        if is_last && self.held.amounts.get(&Resource::Cpu) > self.held.threads() as u64 * UNIT {
            return None;
        }
        chosen.domains.sort_by_key(|share| share.numa_node);
        threads.sort_by_key(|thread: &Thread| thread.number);
        (chosen.threads, chosen.parts) =
            threads.into_iter().map(|thread| (thread.number, thread.part)).unzip();
        chosen.parts.dedup();
        Some(chosen)
    }

    /// Every domain, in the order in which to use them.
    fn rooms(
        &self,
        home: &[usize],
        (cpu, memory): (u64, u64),
        is_choosy: bool,
        selection: &Selection<'_>,
    ) -> ByDomain<Room<'_>> {
        let is_exclusive = self.hardware.exclusive_cpus;
        let threads_to_score = match self.hardware.prefer.is_empty() {
            true => 0,
            false if selection.is_about(&Resource::Cpu) => usize::MAX,
            false => 1,
        };
        let room = |(at, domain): (usize, _)| {
            let domain: &Domain = domain;
            let held = self.held.in_domain(domain.numa_node);
            let threads =
                || domain.cores.iter().flat_map(|core| self.free_threads(core, selection));
            let most = if is_exclusive || is_choosy {
                threads().map(|thread| UNIT - self.load_of(thread)).sum()
            } else {
                u64::MAX
            };
            let room = Room {
                domain,
                cpu: domain.cpu.saturating_sub(held.0).min(most),
                memory: domain.memory.saturating_sub(held.1),
            };
            let holds_all = room.cpu >= cpu && room.memory >= memory;
            let best = threads()
                .take(threads_to_score)
                .map(|thread| self.scores_of_thread(thread, selection))
                .max();
            // Exclusive threads go where they fit most tightly, which keeps other domains whole. Shared ones spread out.
            let tightness = if is_exclusive && holds_all { room.cpu } else { 0 };
            let usable = (room.cpu.min(cpu), room.memory.min(memory), room.cpu);
            ((!home.contains(&at), !holds_all, Reverse(best), tightness, Reverse(usable)), room)
        };
        let mut rooms: ByDomain<_> = self.machine.domains.iter().enumerate().map(room).collect();
        rooms.sort_by(|a, b| a.0.cmp(&b.0));
        rooms.into_iter().map(|(_, room)| room).collect()
    }

    fn free_threads(&self, core: &Core, selection: &Selection<'_>) -> impl Iterator<Item = Thread> {
        core.threads.iter().copied().filter(|thread| {
            let is_taken = self.held.has_thread(thread.number)
                || self.hardware.exclusive_cpus && self.load_of(*thread) > 0;
            !is_taken && selection.has(&Resource::Cpu, thread.part)
        })
    }

    fn load_of(&self, thread: Thread) -> u64 {
        self.thread_loads.get(&thread.number).copied().unwrap_or(0)
    }

    fn scores_of_thread(&self, thread: Thread, selection: &Selection<'_>) -> Scores {
        if selection.is_about(&Resource::Cpu) {
            selection.scores_of_part(&Resource::Cpu, thread.part)
        } else {
            Scores::new()
        }
    }

    /// The most preferred and most powerful cores first, and whole ones while it can use them whole.
    fn own_threads(&self, domain: &Domain, count: usize, selection: &Selection<'_>) -> Vec<Thread> {
        let mut cores: Vec<_> = (domain.cores.iter().take_while(|_| count > 0))
            .filter_map(|core| {
                let free: Vec<Thread> = self.free_threads(core, selection).collect();
                Some((
                    Reverse((self.scores_of_thread(*free.first()?, selection), core.efficiency)),
                    free.len() == core.threads.len(),
                    free,
                ))
            })
            .collect();
        let mut threads = Vec::new();
        while threads.len() < count {
            let wanted = count - threads.len();
            let order = |at: &usize| {
                let (merit, is_whole, free) = &cores[*at];
                (merit, !(*is_whole && free.len() <= wanted), *is_whole)
            };
            let Some(best) = (0..cores.len()).min_by_key(order) else { break };
            threads.extend(cores.remove(best).2.into_iter().take(wanted));
        }
        threads
    }
}

/// Shares `total` evenly among the first `near` rooms, and puts what they cannot take in the others, in turn.
fn divide(
    total: u64,
    rooms: impl Iterator<Item = u64>,
    near: usize,
    step: u64,
) -> Option<ByDomain<u64>> {
    let mut shares: ByDomain<u64> = rooms.map(|room| room - room % step).collect();
    let mut order: ByDomain<usize> = (0..shares.len()).collect();
    order.get_mut(..near)?.sort_by_key(|at| shares[*at]);
    let mut left = total;
    for (done, at) in order.into_iter().enumerate() {
        let even = left.div_ceil(near.saturating_sub(done).max(1) as u64).next_multiple_of(step);
        shares[at] = shares[at].min(even).min(left);
        left -= shares[at];
    }
    (left == 0).then_some(shares)
}
