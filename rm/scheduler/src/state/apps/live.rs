//! An application's live containers, by number.

use std::ops::{Index, Range};

use super::Container;
use crate::keys::work::charge;

/// Numbers only rise, so a grant is a push. An end leaves a gap, until half are gaps.
#[derive(Debug, Clone, Default)]
pub struct LiveContainers {
    /// Apart from the containers, so that a search reads little memory.
    numbers: Vec<u64>,
    containers: Vec<Option<Container>>,
    live: usize,
}

impl Index<&u64> for LiveContainers {
    type Output = Container;

    fn index(&self, number: &u64) -> &Container {
        self.get(number).expect("the container is live")
    }
}

impl LiveContainers {
    pub fn len(&self) -> usize {
        self.live
    }

    pub fn is_empty(&self) -> bool {
        self.live == 0
    }

    pub fn push(&mut self, container: Container) {
        let number = container.grant.id.number;
        if self.numbers.last() < Some(&number) {
            self.numbers.push(number);
            self.containers.push(Some(container));
        } else {
            // It is taken back after a restore.
            let at = self.numbers.partition_point(|it| *it < number);
            assert!(self.get(&number).is_none(), "no two live containers have one number");
            if self.numbers[at] == number {
                self.containers[at] = Some(container);
            } else {
                self.numbers.insert(at, number);
                self.containers.insert(at, Some(container));
            }
        }
        self.live += 1;
    }

    fn position(&self, number: u64) -> Option<usize> {
        // Those since the gaps were last closed are numbered on without a break.
        let from_end = usize::try_from(self.numbers.last()?.checked_sub(number)?).ok()?;
        let guess = (self.numbers.len() - 1).checked_sub(from_end);
        guess
            .filter(|at| self.numbers[*at] == number)
            .or_else(|| self.numbers.binary_search(&number).ok())
    }

    pub fn get(&self, number: &u64) -> Option<&Container> {
        self.containers[self.position(*number)?].as_ref()
    }

    pub fn get_mut(&mut self, number: &u64) -> Option<&mut Container> {
        let at = self.position(*number)?;
        self.containers[at].as_mut()
    }

    pub fn remove(&mut self, number: &u64) -> Option<Container> {
        let at = self.position(*number)?;
        let container = self.containers[at].take()?;
        self.live -= 1;
        if self.live <= self.containers.len() / 2 {
            self.close_gaps();
        }
        Some(container)
    }

    fn close_gaps(&mut self) {
        self.containers.retain(Option::is_some);
        self.numbers.clear();
        self.numbers.extend(self.containers.iter().flatten().map(|it| it.grant.id.number));
        self.containers.shrink_to(4 * self.live);
        self.numbers.shrink_to(4 * self.live);
    }

    /// In order of number, as are the other lists.
    pub fn values(&self) -> impl DoubleEndedIterator<Item = &Container> + Clone {
        self.containers.iter().flatten()
    }

    pub fn numbers(&self) -> impl Iterator<Item = u64> {
        self.values().map(|container| container.grant.id.number)
    }

    pub fn within(&self, numbers: Range<u64>) -> impl Iterator<Item = &Container> + use<'_> {
        self.places(numbers).iter().flatten()
    }

    /// Whether any of `numbers` is live. It looks both ways from one that has just ended, so that
    /// ending them all does not pass the same gaps again and again.
    pub fn has_any_beside(&self, ended: u64, numbers: Range<u64>) -> bool {
        let (before, after) = (self.places(numbers.start..ended), self.places(ended..numbers.end));
        let (mut before, mut after) = (before.iter().rev(), after.iter());
        let steps = 0..before.len().max(after.len());
        steps
            .inspect(|_| charge(1))
            .any(|_| [before.next(), after.next()].into_iter().flatten().any(Option::is_some))
    }

    fn places(&self, numbers: Range<u64>) -> &[Option<Container>] {
        let [from, to] =
            [numbers.start, numbers.end].map(|end| self.numbers.partition_point(|it| *it < end));
        &self.containers[from..to]
    }
}
