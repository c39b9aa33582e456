//! The containers whose files are being fetched or stored, and how far each has got.

use std::collections::BTreeMap;
use std::sync::Arc;

use creel_common::ids::ContainerId;
use creel_common::preparation::Preparation;
use parking_lot::Mutex;

type Progress = Arc<dyn Fn() -> Preparation + Send + Sync>;

#[derive(Default)]
pub struct Fetches(Mutex<BTreeMap<ContainerId, Progress>>);

/// The container is listed until this is dropped.
pub struct Listed<'a>(&'a Fetches, ContainerId);

impl Fetches {
    pub fn list(&self, id: ContainerId, progress: Progress) -> Listed<'_> {
        self.0.lock().insert(id, progress);
        Listed(self, id)
    }

    pub fn read(&self) -> BTreeMap<ContainerId, Preparation> {
        self.0.lock().iter().map(|(id, progress)| (*id, progress())).collect()
    }
}

impl Drop for Listed<'_> {
    fn drop(&mut self) {
        self.0.0.lock().remove(&self.1);
    }
}
