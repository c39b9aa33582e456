//! Values that a snapshot shares with the scheduler, which copies each only when it next changes it.

use std::hash::Hash;
use std::ops::{Deref, DerefMut, Index, IndexMut};

use foldhash::HashMap;
// It has no weak count, so that changing what is not shared takes no atomic write.
use triomphe::Arc;

#[derive(Debug, Clone, Default)]
pub struct Shared<T>(Arc<T>);

impl<T> From<T> for Shared<T> {
    fn from(value: T) -> Self {
        Self(Arc::new(value))
    }
}

impl<T> Deref for Shared<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: Clone> DerefMut for Shared<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        Arc::make_mut(&mut self.0)
    }
}

/// A list that is shared `CHUNK` items at a time.
#[derive(Debug, Clone)]
pub struct SharedList<T, const CHUNK: usize>(Vec<Shared<Vec<T>>>);

impl<T, const CHUNK: usize> Default for SharedList<T, CHUNK> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T: Clone, const CHUNK: usize> SharedList<T, CHUNK> {
    pub fn len(&self) -> usize {
        self.0.last().map_or(0, |last| (self.0.len() - 1) * CHUNK + last.len())
    }

    pub fn get(&self, at: usize) -> Option<&T> {
        self.0.get(at / CHUNK)?.get(at % CHUNK)
    }

    pub fn push(&mut self, item: T) {
        match self.0.last_mut().filter(|last| last.len() < CHUNK) {
            Some(last) => last.push(item),
            None => self.0.push(vec![item].into()),
        }
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = &T> + Clone {
        self.iter_from(0)
    }

    pub fn iter_from(&self, first: usize) -> impl ExactSizeIterator<Item = &T> + Clone {
        (first..self.len()).map(|at| &self[at])
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.0.iter_mut().flat_map(|chunk| chunk.iter_mut())
    }
}

impl<T, const CHUNK: usize> Index<usize> for SharedList<T, CHUNK> {
    type Output = T;

    #[inline]
    fn index(&self, at: usize) -> &T {
        &self.0[at / CHUNK][at % CHUNK]
    }
}

impl<T: Clone, const CHUNK: usize> IndexMut<usize> for SharedList<T, CHUNK> {
    #[inline]
    fn index_mut(&mut self, at: usize) -> &mut T {
        &mut self.0[at / CHUNK][at % CHUNK]
    }
}

/// A map whose values are shared one by one.
#[derive(Debug, Clone)]
pub struct SharedMap<K, V>(HashMap<K, Shared<V>>);

impl<K, V> Default for SharedMap<K, V> {
    fn default() -> Self {
        Self(HashMap::default())
    }
}

impl<K: Hash + Eq, V: Clone> SharedMap<K, V> {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn contains_key(&self, key: &K) -> bool {
        self.0.contains_key(key)
    }

    pub fn get(&self, key: &K) -> Option<&V> {
        self.0.get(key).map(Deref::deref)
    }

    pub fn get_mut(&mut self, key: &K) -> Option<&mut V> {
        self.0.get_mut(key).map(DerefMut::deref_mut)
    }

    pub fn get_or_default(&mut self, key: K) -> &mut V
    where
        V: Default,
    {
        self.0.entry(key).or_default()
    }

    pub fn insert(&mut self, key: K, value: V) {
        self.0.insert(key, value.into());
    }

    pub fn remove(&mut self, key: &K) -> Option<V> {
        self.0.remove(key).map(|value| Arc::unwrap_or_clone(value.0))
    }

    pub fn keys(&self) -> impl Iterator<Item = &K> {
        self.0.keys()
    }

    pub fn values(&self) -> impl Iterator<Item = &V> {
        self.0.values().map(Deref::deref)
    }

    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut V> {
        self.0.values_mut().map(DerefMut::deref_mut)
    }
}

impl<K: Hash + Eq, V> Index<&K> for SharedMap<K, V> {
    type Output = V;

    fn index(&self, key: &K) -> &V {
        &self.0[key]
    }
}
