//! Lets values that an application sends again and again share their memory.

use std::collections::VecDeque;
use std::sync::Arc;

const KINDS_REMEMBERED: usize = 16;

#[derive(Debug)]
pub struct Recent<T: ?Sized>(VecDeque<Arc<T>>);

impl<T: ?Sized> Clone for Recent<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T: ?Sized> Default for Recent<T> {
    fn default() -> Self {
        Self(VecDeque::new())
    }
}

impl<T: PartialEq + ?Sized> Recent<T> {
    /// A recent value that equals `value`, or else `value` itself.
    pub fn share(&mut self, value: Arc<T>) -> Arc<T> {
        if let Some(shared) =
            self.0.iter().find(|recent| Arc::ptr_eq(recent, &value) || **recent == value)
        {
            return shared.clone();
        }
        self.remember(value)
    }

    fn remember(&mut self, value: Arc<T>) -> Arc<T> {
        self.0.truncate(KINDS_REMEMBERED - 1);
        self.0.push_front(value.clone());
        value
    }
}

impl<T: PartialEq + Clone> Recent<T> {
    /// The same, for a value that is copied only if it is new.
    pub fn share_copy(&mut self, value: &T) -> Arc<T> {
        let known = self.0.iter().find(|recent| ***recent == *value).cloned();
        known.unwrap_or_else(|| self.remember(Arc::new(value.clone())))
    }
}
