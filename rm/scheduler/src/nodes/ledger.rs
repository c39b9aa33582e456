//! What one node offers, and which parts of it are held.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use creel_common::resources::{Assignment, Member, Offer, Resource, Resources, UNIT};

/// Scalars, numbers from ranges, and shares of set members.
///
/// What is held is kept apart from what is offered, so that a node can return with a different
/// offer while its containers run.
#[derive(Debug, Clone, Default)]
pub struct Ledger {
    offer: Offer,
    capacity: Resources,
    /// What is neither held nor reserved.
    free: Resources,
    held: Held,
    reserved: Resources,
    /// The number given out last. Starting after it leaves a closed port time to drain.
    last_numbers: BTreeMap<Resource, u32>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Held {
    pub amounts: Resources,
    numbers: BTreeSet<(Resource, u32)>,
    /// Thousandths of each member.
    shares: BTreeMap<(Resource, Arc<str>), u64>,
}

impl Held {
    /// False if that gives out a number twice, or more than the whole of a member.
    pub fn add(&mut self, amounts: &Resources, assignment: Option<&Assignment>) -> bool {
        self.amounts.add(amounts);
        let Some(assignment) = assignment else { return true };
        let mut is_sound = true;
        for number in numbers_of(assignment) {
            is_sound &= self.numbers.insert(number);
        }
        for (member, share) in shares_of(amounts, assignment) {
            let held = self.shares.entry(member).or_default();
            *held += share;
            is_sound &= *held <= UNIT;
        }
        is_sound
    }

    fn remove(&mut self, amounts: &Resources, assignment: Option<&Assignment>) {
        self.amounts.subtract(amounts);
        let Some(assignment) = assignment else { return };
        for number in numbers_of(assignment) {
            self.numbers.remove(&number);
        }
        for (member, share) in shares_of(amounts, assignment) {
            match self.shares.get_mut(&member) {
                Some(held) if *held > share => *held -= share,
                _ => drop(self.shares.remove(&member)),
            }
        }
    }
}

fn numbers_of(assignment: &Assignment) -> impl Iterator<Item = (Resource, u32)> {
    (assignment.numbers.iter())
        .flat_map(|(resource, numbers)| numbers.iter().map(|number| (resource.clone(), *number)))
}

fn shares_of(
    amounts: &Resources,
    assignment: &Assignment,
) -> impl Iterator<Item = ((Resource, Arc<str>), u64)> {
    assignment.members.iter().flat_map(|(resource, members)| {
        let share = amounts.get(resource).min(UNIT);
        members.iter().map(move |member| ((resource.clone(), member.name.clone()), share))
    })
}

impl Ledger {
    /// The most numbers from one range that a container may hold: as many as there are ports.
    const MAX_NUMBERS: u64 = 1 << 16;

    pub fn set_offer(&mut self, offer: &Offer) {
        self.offer = offer.clone();
        self.capacity = offer.capacity();
        self.recount_free();
    }

    pub fn set_reserved(&mut self, reserved: Resources) {
        self.reserved = reserved;
        self.recount_free();
    }

    /// Counted afresh, since the offer may have shrunk below what is held.
    fn recount_free(&mut self) {
        self.free = self.capacity.minus(&self.held.amounts.plus(&self.reserved));
    }

    /// The same offer, with nothing held or reserved.
    pub fn emptied(&self) -> Self {
        let mut empty = Self::default();
        empty.set_offer(&self.offer);
        empty
    }

    pub fn reserved(&self) -> &Resources {
        &self.reserved
    }

    pub fn capacity(&self) -> &Resources {
        &self.capacity
    }

    pub fn free(&self) -> &Resources {
        &self.free
    }

    pub fn held(&self) -> &Held {
        &self.held
    }

    /// Whether `need` would fit if the node were empty.
    pub fn could_hold(&self, need: &Resources) -> bool {
        self.capacity.holds(need) && self.divides(need)
    }

    /// Whether `need` fits now.
    pub fn has_room(&self, need: &Resources) -> bool {
        self.free.holds(need) && self.has_parts(need)
    }

    /// Whether `need` would fit now if only `reserved` were reserved.
    pub fn has_room_beside(&self, reserved: &Resources, need: &Resources) -> bool {
        self.capacity.minus(&self.held.amounts.plus(reserved)).holds(need) && self.has_parts(need)
    }

    /// Free ranges are never fewer than the amounts say, but a set's free shares may be scattered.
    fn has_parts(&self, need: &Resources) -> bool {
        self.divides(need)
            && self
                .offer
                .sets
                .keys()
                .all(|resource| self.choose_members(resource, need.get(resource)).is_some())
    }

    /// Ranges are given out in whole numbers, and sets in whole members or a share of one.
    fn divides(&self, need: &Resources) -> bool {
        let is_whole = |resource: &Resource| need.get(resource).is_multiple_of(resource.scale());
        let is_few =
            |resource: &Resource| need.get(resource) / resource.scale() <= Self::MAX_NUMBERS;
        self.offer.ranges.keys().all(|resource| is_whole(resource) && is_few(resource))
            && self
                .offer
                .sets
                .keys()
                .all(|resource| is_whole(resource) || need.get(resource) < UNIT)
    }

    /// The numbers and members for a `need` that has room. `None` if it is all scalars.
    pub fn choose(&self, need: &Resources) -> Option<Assignment> {
        let mut assignment = Assignment::default();
        for (resource, ranges) in
            self.offer.ranges.iter().filter(|(resource, _)| need.get(resource) > 0)
        {
            let count = (need.get(resource) / resource.scale()) as usize;
            assignment
                .numbers
                .insert(resource.clone(), self.choose_numbers(resource, ranges, count));
        }
        for resource in self.offer.sets.keys().filter(|resource| need.get(resource) > 0) {
            let members = self.choose_members(resource, need.get(resource)).unwrap_or_default();
            assignment.members.insert(resource.clone(), members.into_iter().cloned().collect());
        }
        (assignment != Assignment::default()).then_some(assignment)
    }

    fn choose_numbers(&self, resource: &Resource, ranges: &[[u32; 2]], count: usize) -> Vec<u32> {
        let start = self.last_numbers.get(resource).map_or(0, |last| last.saturating_add(1));
        let from_start = ranges.iter().flat_map(|[first, last]| start.max(*first)..=*last);
        let before_start = ranges
            .iter()
            .flat_map(|[first, last]| *first..=*last)
            .take_while(|number| *number < start);
        let is_free = |number: &u32| !self.held.numbers.contains(&(resource.clone(), *number));
        from_start.chain(before_start).filter(is_free).take(count).collect()
    }

    fn choose_members(&self, resource: &Resource, amount: u64) -> Option<Vec<&Member>> {
        let members = self.offer.sets.get(resource)?.iter();
        let held = |member: &Member| {
            self.held.shares.get(&(resource.clone(), member.name.clone())).copied().unwrap_or(0)
        };
        if amount.is_multiple_of(UNIT) {
            let count = (amount / UNIT) as usize;
            let unused: Vec<&Member> =
                members.filter(|member| held(member) == 0).take(count).collect();
            return (unused.len() == count).then_some(unused);
        }
        // The fullest member with room, which keeps others whole.
        let shared = members
            .filter(|member| held(member) + amount <= UNIT)
            .min_by_key(|member| UNIT - held(member));
        shared.map(|member| vec![member])
    }

    pub fn take(&mut self, amounts: &Resources, assignment: Option<&Assignment>) {
        self.held.add(amounts, assignment);
        self.last_numbers.extend(assignment.into_iter().flat_map(numbers_of));
        self.free.subtract(amounts);
    }

    pub fn give_back(&mut self, amounts: &Resources, assignment: Option<&Assignment>) {
        self.held.remove(amounts, assignment);
        self.recount_free();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ledger(offered: &str) -> Ledger {
        let mut offer = Offer::default();
        offer.override_with(offered).unwrap();
        let mut ledger = Ledger::default();
        ledger.set_offer(&offer);
        ledger
    }

    fn need(json: &str) -> Resources {
        serde_json::from_str(json).unwrap()
    }

    fn take(ledger: &mut Ledger, need: &Resources) -> Assignment {
        assert!(ledger.has_room(need));
        let assignment = ledger.choose(need).unwrap();
        ledger.take(need, Some(&assignment));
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
        ledger.give_back(&two, Some(&first));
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
        assert_eq!(ledger.free(), &need(r#"{"gpu": 0.8}"#));
        assert!(!ledger.has_room(&need(r#"{"gpu": 0.6}"#)));
        assert!(ledger.could_hold(&need(r#"{"gpu": 2}"#)));
    }

    #[test]
    fn a_smaller_offer_frees_nothing_that_is_gone() {
        let mut ledger = ledger("cpu:4");
        let two = need(r#"{"cpu": 2}"#);
        ledger.take(&two, None);
        ledger.take(&two, None);
        ledger.set_offer(&Offer::machine(2, 0));
        ledger.give_back(&two, None);
        assert!(!ledger.has_room(&need(r#"{"cpu": 1}"#)));
    }
}
