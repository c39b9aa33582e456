//! What is kept for each application: its trees, and the packs that they are in.

use anyhow::Result;
use creel_common::content::ContentHash;
use creel_common::ids::{AppId, RequestId};
use creel_common::names::UserName;
use creel_common::time::Timestamp;
use creel_common::wire::{AppStorage, Outputs};

use super::Store;
use super::database::{Statement, Value, sql};
use super::documents::to_json;
use super::tables::{insert, push_in};

/// This keeps each commit short, since scheduling waits for it.
const ROWS_AT_ONCE: usize = 1024;
const APPS_SHOWN: i64 = 20;

/// What a tree is to its application.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kept {
    Job,
    /// With the number of their container.
    Logs(u64),
    Outputs(u64),
}

impl Kept {
    fn key(self) -> (&'static str, i64) {
        match self {
            Self::Job => ("job", 0),
            Self::Logs(container) => ("logs", container.cast_signed()),
            Self::Outputs(container) => ("outputs", container.cast_signed()),
        }
    }
}

pub struct ResultRecord {
    pub kept: Kept,
    pub tree: ContentHash,
    /// The API's JSON is what is stored.
    pub outputs: Option<Outputs>,
}

fn task_key(request: &RequestId, task: u64) -> String {
    format!("{request}/{task}")
}

impl Store {
    /// Has the application hold `packs`, and keeps each record unless there is one already. False,
    /// with no record kept, if one of the packs has gone.
    pub async fn keep_results(
        &self,
        app: AppId,
        packs: &[u64],
        records: Vec<ResultRecord>,
    ) -> Result<bool> {
        let (mut records, mut batches) = (Some(records), packs.chunks(ROWS_AT_ONCE).peekable());
        while let Some(batch) = batches.next() {
            let mut writer = self.writer().await;
            let mut db = writer.begin().await?;
            let present = |mut query: Statement| {
                push_in(
                    query.push(" FROM packs WHERE bytes > 0 AND "),
                    self.dialect(),
                    "id",
                    batch,
                );
                query
            };
            let [found]: [usize; 1] =
                db.one(present(self.dialect().select("count(*)", ""))).await?;
            if found < batch.len() {
                return Ok(false);
            }
            let mut hold = present(sql("INSERT INTO holds SELECT ?, id").bind(app.number));
            hold.push(" ON CONFLICT DO NOTHING");
            db.execute(hold).await?;
            if let Some(records) = records.take_if(|_| batches.peek().is_none()) {
                let row = |ResultRecord { kept, tree, outputs }| -> [Value; 6] {
                    let (kind, container) = kept.key();
                    let task = outputs
                        .as_ref()
                        .and_then(|it| Some(task_key(&it.request_id, it.task?.number)));
                    let (tree, outputs) = (tree.to_string(), outputs.as_ref().map(to_json));
                    [
                        app.number.into(),
                        kind.into(),
                        container.into(),
                        tree.into(),
                        task.into(),
                        outputs.into(),
                    ]
                };
                let columns = ["app", "kind", "container", "tree", "task", "outputs"];
                let ending = " ON CONFLICT DO NOTHING";
                insert(&mut db, "results", &columns, ending, records.into_iter(), row).await?;
            }
            db.commit().await?;
        }
        Ok(true)
    }

    pub async fn kept_tree(&self, app: AppId, kept: Kept) -> Result<Option<ContentHash>> {
        let (kind, container) = kept.key();
        let query = self
            .dialect()
            .select("tree", "FROM results WHERE app = ? AND kind = ? AND container = ?");
        self.first_tree(query.bind(app.number).bind(kind).bind(container)).await
    }

    /// Those of the task's latest container before this one.
    pub async fn earlier_outputs(
        &self,
        app: AppId,
        (request, task): (&RequestId, u64),
        container: u64,
    ) -> Result<Option<ContentHash>> {
        let latest = "FROM results WHERE app = ? AND task = ? AND container < ? ORDER BY container DESC LIMIT 1";
        let query =
            self.dialect().select("tree", latest).bind(app.number).bind(task_key(request, task));
        self.first_tree(query.bind(container.cast_signed())).await
    }

    async fn first_tree(&self, query: Statement) -> Result<Option<ContentHash>> {
        Ok(self.reader().await?.all::<[ContentHash; 1]>(query).await?.into_flattened().pop())
    }

    /// In order of their containers, from above `after`.
    pub async fn outputs(&self, app: AppId, after: u64, limit: usize) -> Result<Vec<Outputs>> {
        let query = sql(
            "SELECT outputs FROM results WHERE app = ? AND kind = 'outputs' AND container > ? \
            ORDER BY container LIMIT ?",
        );
        let query = query.bind(app.number).bind(i64::try_from(after).unwrap_or(i64::MAX));
        self.reader().await?.all(query.bind(limit as i64)).await
    }

    /// The user's applications that hold the most.
    pub async fn largest_holders(&self, store: &str, user: &UserName) -> Result<Vec<AppStorage>> {
        let query = self.dialect().select(
            "app, cluster_timestamp, name, total",
            "FROM (SELECT app, CAST(sum(bytes) AS BIGINT) AS total FROM holds JOIN packs ON id = pack \
             WHERE store = ? AND user_name = ? GROUP BY app) AS held JOIN apps USING (app) \
             ORDER BY total DESC, app LIMIT ?",
        );
        let rows = self
            .reader()
            .await?
            .all(query.bind(store).bind(user.as_str()).bind(APPS_SHOWN))
            .await?;
        let holder = |(number, cluster_timestamp, name, bytes)| AppStorage {
            id: AppId { number, cluster_timestamp },
            name,
            bytes,
        };
        Ok(rows.into_iter().map(holder).collect())
    }

    /// The numbers of some that hold packs, and ended before `cutoff`.
    pub async fn old_holders(&self, cutoff: Timestamp) -> Result<Vec<u32>> {
        let query = self.dialect().select(
            "app",
            "FROM apps WHERE settled = 1 AND finished_at < ? \
             AND EXISTS (SELECT 1 FROM holds WHERE holds.app = apps.app) LIMIT 100",
        );
        let query = query.bind(cutoff.0.cast_signed());
        Ok(self.reader().await?.all::<[u32; 1]>(query).await?.into_flattened())
    }

    /// Removes all of an application's records of results, and then some of its holds. Returns
    /// those packs, or none once it holds none.
    pub async fn release_some(&self, app: u32) -> Result<Vec<u64>> {
        let (dialect, most) = (self.dialect(), ROWS_AT_ONCE as i64);
        for (table, key) in [("results", "container"), ("holds", "pack")] {
            loop {
                let query = dialect.select(key, format_args!("FROM {table} WHERE app = ? LIMIT ?"));
                let keys: Vec<[u64; 1]> =
                    self.reader().await?.all(query.bind(app).bind(most)).await?;
                if keys.is_empty() {
                    break;
                }
                let mut delete = sql(format!("DELETE FROM {table} WHERE app = ? AND ")).bind(app);
                push_in(&mut delete, dialect, key, keys.as_flattened());
                self.execute(delete).await?;
                if table == "holds" {
                    return Ok(keys.into_flattened());
                }
            }
        }
        Ok(Vec::new())
    }
}
