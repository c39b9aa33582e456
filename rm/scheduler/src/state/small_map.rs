//! An ordered map for where most have one entry. A `BTreeMap` would take room for eleven.

use std::collections::BTreeMap;
use std::ops::Bound::{self, Unbounded};
use std::ops::RangeBounds;

#[derive(Debug)]
pub enum SmallMap<K, V> {
    One(K, V),
    Other(BTreeMap<K, V>),
}

impl<K, V> Default for SmallMap<K, V> {
    fn default() -> Self {
        Self::Other(BTreeMap::new())
    }
}

impl<K: Ord, V> SmallMap<K, V> {
    pub fn len(&self) -> usize {
        match self {
            Self::One(..) => 1,
            Self::Other(all) => all.len(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn get<Q: Ord>(&self, key: &Q) -> Option<&V>
    where
        K: std::borrow::Borrow<Q>,
    {
        match self {
            Self::One(own, value) => (own.borrow() == key).then_some(value),
            Self::Other(all) => all.get(key),
        }
    }

    pub fn get_mut<Q: Ord>(&mut self, key: &Q) -> Option<&mut V>
    where
        K: std::borrow::Borrow<Q>,
    {
        match self {
            Self::One(own, value) => (K::borrow(own) == key).then_some(value),
            Self::Other(all) => all.get_mut(key),
        }
    }

    /// Adds the entry if it is missing. `key` becomes the equal one that the map has.
    pub fn get_or_default(&mut self, key: &mut K) -> &mut V
    where
        K: Clone,
        V: Default,
    {
        *self = match std::mem::take(self) {
            Self::One(own, value) if own != *key => Self::Other([(own, value)].into()),
            Self::Other(all) if all.is_empty() => Self::One(key.clone(), V::default()),
            same => same,
        };
        match self {
            Self::One(own, value) => {
                key.clone_from(own);
                value
            }
            Self::Other(all) => {
                let entry = all.entry(key.clone());
                key.clone_from(entry.key());
                entry.or_default()
            }
        }
    }

    /// False if it had no such entry.
    pub fn remove<Q: Ord>(&mut self, key: &Q) -> bool
    where
        K: std::borrow::Borrow<Q>,
    {
        match self {
            Self::One(own, _) if K::borrow(own) != key => false,
            Self::One(..) => {
                *self = Self::default();
                true
            }
            Self::Other(all) => all.remove(key).is_some(),
        }
    }

    pub fn first_from(&self, start: Bound<K>) -> Option<&K> {
        match self {
            Self::One(own, _) => (start, Unbounded).contains(own).then_some(own),
            Self::Other(all) => all.range((start, Unbounded)).next().map(|(key, _)| key),
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (&K, &V)> {
        let (one, all) = match self {
            Self::One(own, value) => (Some((own, value)), Default::default()),
            Self::Other(all) => (None, all.iter()),
        };
        one.into_iter().chain(all)
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = (&K, &mut V)> {
        let (one, all) = match self {
            Self::One(own, value) => (Some((&*own, value)), Default::default()),
            Self::Other(all) => (None, all.iter_mut()),
        };
        one.into_iter().chain(all)
    }
}

#[cfg(test)]
mod tests {
    use std::ops::Bound::Excluded;

    use super::*;

    #[test]
    fn it_does_what_a_btree_map_does() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut small, mut model) = (SmallMap::<u8, u32>::default(), BTreeMap::<u8, u32>::new());
        for _ in 0..2000 {
            let mut key = random.u8(..3);
            if random.bool() {
                *small.get_or_default(&mut key) += 1;
                *model.entry(key).or_default() += 1;
            } else {
                assert_eq!(small.remove(&key), model.remove(&key).is_some());
            }
            let other = random.u8(..3);
            assert_eq!(small.get(&other), model.get(&other));
            assert_eq!(small.first_from(Excluded(other)), model.keys().find(|it| **it > other));
            assert!(small.iter().eq(&model) && small.len() == model.len());
        }
    }
}
