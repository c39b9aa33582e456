//! Large values that records repeat. Each is stored once for each application, under its digest.

use std::any::Any;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use anyhow::{Context, Result};
use creel_common::credentials::fingerprint;
use creel_common::ids::AppId;
use futures_util::TryStreamExt;
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::database::{Db, sql};
use super::documents::{from_json, to_json};
use super::tables::insert;

/// A row and a digest cost about as much as writing this many bytes again.
const LARGE_BYTES: usize = 1 << 10;
const PARTS_PER_QUERY: usize = 256;
/// How many remembered values a commit pays to look over, on average.
const SWEPT_PER_COMMIT: usize = 16;

/// It stops at the first bytes that are too many.
pub fn is_large(value: &impl Serialize) -> bool {
    serde_json::to_writer(&mut [0; LARGE_BYTES][..], value).is_err()
}

/// An application's number, and the address of a value.
type Place = (u32, usize);

struct Remembered {
    digest: String,
    /// It has a `Weak`, which keeps the address from being reused and the value from being changed.
    is_alive: Box<dyn Fn() -> bool + Send + Sync>,
}

/// The values in memory that are known to be stored, so that none is serialised or hashed twice.
#[derive(Default)]
pub struct StoredParts {
    by_place: HashMap<Place, Remembered>,
    changes_since_sweep: usize,
}

#[cfg(test)]
impl StoredParts {
    pub fn len(&self) -> usize {
        self.by_place.len()
    }
}

/// The parts of one commit.
pub struct PartWriter<'a> {
    stored: &'a Mutex<StoredParts>,
    by_place: HashMap<Place, Remembered>,
    contents: BTreeMap<(u32, String), String>,
}

fn place_of<T: ?Sized>(app: AppId, value: &Arc<T>) -> Place {
    (app.number, Arc::as_ptr(value).addr())
}

impl<'a> PartWriter<'a> {
    pub fn new(stored: &'a Mutex<StoredParts>) -> Self {
        Self { stored, by_place: HashMap::new(), contents: BTreeMap::new() }
    }

    /// Returns its digest.
    pub fn add(&mut self, app: AppId, value: &impl Serialize) -> String {
        let content = to_json(value);
        let digest = fingerprint(content.as_bytes());
        self.contents.entry((app.number, digest.clone())).or_insert(content);
        digest
    }

    /// The digest that this very value was last given, or else what `add` makes of it.
    pub fn once<T: ?Sized + Send + Sync + 'static>(
        &mut self,
        app: AppId,
        value: &Arc<T>,
        add: impl FnOnce(&mut Self) -> Option<String>,
    ) -> Option<String> {
        let place = place_of(app, value);
        let find = |all: &HashMap<Place, Remembered>| Some(all.get(&place)?.digest.clone());
        if let Some(digest) = find(&self.by_place).or_else(|| find(&self.stored.lock().by_place)) {
            return Some(digest);
        }
        let (digest, weak) = (add(self)?, Arc::downgrade(value));
        let is_alive = Box::new(move || weak.strong_count() > 0);
        self.by_place.insert(place, Remembered { digest: digest.clone(), is_alive });
        Some(digest)
    }

    pub async fn write(&mut self, db: &mut Db<'_>) -> Result<()> {
        let rows = std::mem::take(&mut self.contents).into_iter();
        let values = |((app, digest), content): ((u32, String), String)| {
            [app.into(), digest.into(), content.into()]
        };
        insert(db, "parts", &["app", "digest", "content"], " ON CONFLICT DO NOTHING", rows, values)
            .await
    }

    /// Only now may later commits rely on these parts.
    pub fn committed(self) {
        let stored = &mut *self.stored.lock();
        stored.changes_since_sweep += 1 + self.by_place.len();
        stored.by_place.extend(self.by_place);
        if stored.changes_since_sweep * SWEPT_PER_COMMIT >= stored.by_place.len() {
            stored.by_place.retain(|_, it| (it.is_alive)());
            stored.by_place.shrink_to(2 * stored.by_place.len());
            stored.changes_since_sweep = 0;
        }
    }
}

/// Some parts of one application. Each is parsed once, so clones of an `Arc` share its memory.
pub struct PartReader {
    contents: HashMap<String, String>,
    /// Lists of different types can have the same digest.
    parsed: HashMap<String, Vec<Box<dyn Any + Send>>>,
}

impl PartReader {
    pub async fn read(db: &mut Db<'_>, app: AppId, digests: BTreeSet<&str>) -> Result<Self> {
        let mut contents = HashMap::new();
        for chunk in Vec::from_iter(digests).chunks(PARTS_PER_QUERY) {
            let mut query = sql("SELECT digest || ' ' || content FROM parts WHERE app = ");
            // Padded to a power of two, so that there are few distinct statements.
            let padded = chunk.iter().cycle().take(chunk.len().next_power_of_two());
            query
                .push_bind(app.number)
                .push(" AND digest IN ")
                .push_row(padded.map(|it| (*it).into()));
            let mut rows = db.texts(query);
            while let Some(row) = rows.try_next().await? {
                let (digest, content) = row.get()?.split_once(' ').context("a part is damaged")?;
                contents.insert(digest.to_owned(), content.to_owned());
            }
        }
        Ok(Self { contents, parsed: HashMap::new() })
    }

    pub fn get<T: DeserializeOwned + Clone + Send + 'static>(&mut self, digest: &str) -> Result<T> {
        let parsed = self.parsed.entry(digest.to_owned()).or_default();
        if let Some(known) = parsed.iter().find_map(|it| it.downcast_ref::<T>()) {
            return Ok(known.clone());
        }
        let content = self.contents.get(digest);
        let value: T =
            from_json(content.with_context(|| format!("the stored part {digest} is missing"))?)?;
        parsed.push(Box::new(value.clone()));
        Ok(value)
    }
}
