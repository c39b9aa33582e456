//! A value for each caller, such as a lock, that lasts only while some call holds it.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

pub struct WhileUsed<Key, Value>(Mutex<HashMap<Key, Weak<Value>>>);

impl<Key, Value> Default for WhileUsed<Key, Value> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<Key: Hash + Eq + Clone, Value: Default> WhileUsed<Key, Value> {
    pub fn of(&self, key: &Key) -> Arc<Value> {
        let mut all = self.0.lock();
        all.get(key).and_then(Weak::upgrade).unwrap_or_else(|| {
            all.retain(|_, value| value.strong_count() > 0);
            let value = Arc::default();
            all.insert(key.clone(), Arc::downgrade(&value));
            value
        })
    }
}
