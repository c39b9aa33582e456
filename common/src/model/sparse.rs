//! Collections that are nearly always empty, in values of which there may be millions.

use std::collections::BTreeSet;
use std::ops::Deref;
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// A collection whose empty value sorts before all others.
pub trait MayBeEmpty: PartialEq + 'static {
    const EMPTY: &'static Self;
}

impl<T: PartialEq + 'static> MayBeEmpty for Vec<T> {
    const EMPTY: &'static Self = &Self::new();
}

impl<T: PartialEq + 'static> MayBeEmpty for BTreeSet<T> {
    const EMPTY: &'static Self = &Self::new();
}

/// Reads and compares as a `T`, but takes one word while it is empty. Its clones share its items.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Sparse<T>(Option<Arc<T>>);

impl<T> Default for Sparse<T> {
    fn default() -> Self {
        Self(None)
    }
}

impl<T: MayBeEmpty> Deref for Sparse<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        self.0.as_deref().unwrap_or(T::EMPTY)
    }
}

impl<T: MayBeEmpty> From<T> for Sparse<T> {
    fn from(items: T) -> Self {
        Self((items != *T::EMPTY).then(|| Arc::new(items)))
    }
}

impl<T: MayBeEmpty + FromIterator<I>, I> FromIterator<I> for Sparse<T> {
    fn from_iter<All: IntoIterator<Item = I>>(items: All) -> Self {
        T::from_iter(items).into()
    }
}

impl<T: MayBeEmpty + Serialize> Serialize for Sparse<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        T::serialize(self, serializer)
    }
}

impl<'de, T: MayBeEmpty + Deserialize<'de>> Deserialize<'de> for Sparse<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        T::deserialize(deserializer).map(Self::from)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_compares_and_is_written_as_what_it_holds() {
        let lists = [vec![], vec![0], vec![0, 1], vec![1]];
        for (a, b) in lists.iter().flat_map(|a| lists.iter().map(move |b| (a, b))) {
            let text = serde_json::to_string(&Sparse::from(a.clone())).unwrap();
            assert_eq!(text, serde_json::to_string(a).unwrap());
            let read: Sparse<Vec<u8>> = serde_json::from_str(&text).unwrap();
            assert_eq!(read.cmp(&b.clone().into()), a.cmp(b));
        }
        assert_eq!(Sparse::from(Vec::<u8>::new()), Sparse::default());
    }
}
