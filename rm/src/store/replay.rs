//! Reads the records that a replay needs, a page at a time, so that no reader is held for long.

use std::collections::VecDeque;

use anyhow::Result;
use creel_common::ids::AppId;
use creel_common::time::Timestamp;
use creel_scheduler::Journal;

use super::bundles::read_bundles;
use super::history::AppFilter;
use super::requests::with_parts;
use super::rows::NodeRow;
use super::tables::select;
use super::{Store, node_history};

const APPS_PER_PAGE: usize = 256;
const BUNDLES_PER_PAGE: usize = 32;

/// The nodes, and then all the records of each application that had not ended by some time.
pub struct HistoryPages {
    store: Store,
    from: Timestamp,
    to_read: VecDeque<Page>,
}

/// Each has the key after which it starts.
enum Page {
    Nodes,
    Apps(u32),
    Requests(AppId, u64),
    Grants(AppId, u64),
    Completions(AppId, u64),
}

impl Store {
    /// The time from which retention has removed no application.
    pub async fn history_starts_at(&self) -> Result<Timestamp> {
        if self.of_cluster::<u32>("last_removed_app").await? == 0 {
            return Ok(Timestamp(0));
        }
        let oldest = self.dialect().select("min(finished_at)", "FROM apps WHERE settled = 1");
        let [time]: [Option<u64>; 1] = self.reader().await?.one(oldest).await?;
        Ok(Timestamp(time.unwrap_or_default()))
    }

    pub fn history(&self, from: Timestamp) -> HistoryPages {
        HistoryPages { store: self.clone(), from, to_read: [Page::Nodes, Page::Apps(0)].into() }
    }
}

impl HistoryPages {
    pub async fn next(&mut self) -> Result<Option<Journal>> {
        let Some(page) = self.to_read.pop_front() else { return Ok(None) };
        let (store, mut journal) = (&self.store, Journal::default());
        let rest = match page {
            Page::Nodes => {
                let db = &mut store.database.snapshot().await?;
                let nodes = db.all(select::<NodeRow>(store.dialect())).await?;
                journal.nodes = nodes.into_iter().map(NodeRow::record).collect::<Result<_>>()?;
                journal.past_nodes = node_history::read_since(db, self.from).await?;
                None
            }
            Page::Apps(after) => {
                let filter = AppFilter { outlasted: Some(self.from), ..AppFilter::default() };
                let apps = store.apps(&filter, after, APPS_PER_PAGE).await?;
                let last = apps.last().map(|(app, _)| app.id.number);
                for (app, _) in apps {
                    let tables = [Page::Requests, Page::Grants, Page::Completions];
                    self.to_read.extend(tables.map(|page| page(app.id, 0)));
                    journal.apps.insert(app.id, app);
                }
                self.to_read.extend(last.map(Page::Apps));
                None
            }
            Page::Requests(app, after) => {
                let db = &mut store.database.snapshot().await?;
                let (lines, last) = read_bundles(db, app, after, BUNDLES_PER_PAGE).await?;
                journal.requests = with_parts(db, app, lines).await?;
                last.map(|key| Page::Requests(app, key))
            }
            Page::Grants(app, after) => {
                let (grants, last) =
                    read_bundles(&mut store.reader().await?, app, after, BUNDLES_PER_PAGE).await?;
                journal.grants = grants;
                last.map(|key| Page::Grants(app, key))
            }
            Page::Completions(app, after) => {
                let (ends, last) =
                    read_bundles(&mut store.reader().await?, app, after, BUNDLES_PER_PAGE).await?;
                journal.completions = ends;
                last.map(|key| Page::Completions(app, key))
            }
        };
        rest.into_iter().for_each(|page| self.to_read.push_front(page));
        Ok(Some(journal))
    }
}
