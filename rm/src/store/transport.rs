//! The cluster's certificate authority, and whether its resource managers use it.
//!
//! A standby needs both before it can listen, so these writes are not fenced.

use anyhow::{Result, ensure};
use creel_common::server::authority::Authority;

use super::Store;
use super::database::{Database, Statement, sql};
use super::documents::to_json;

const OWN_AUTHORITY: &str = "own_authority";
/// The first that has the columns. On PostgreSQL, only a leader migrates.
const FIRST_SCHEMA: u32 = 9;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PastTransport {
    /// No resource manager has led the cluster yet.
    None,
    OwnAuthority,
    /// Its nodes and users have no token that names an authority.
    Other,
}

impl Store {
    pub async fn past_transport(&self) -> Result<PastTransport> {
        if !self.can_keep_authority().await? {
            return Ok(PastTransport::Other);
        }
        let query = self.dialect().select("epoch, transport", "FROM cluster");
        let (epoch, transport): (u32, Option<String>) = self.reader().await?.one(query).await?;
        Ok(match transport.as_deref() {
            Some(OWN_AUTHORITY) => PastTransport::OwnAuthority,
            _ if epoch == 0 => PastTransport::None,
            _ => PastTransport::Other,
        })
    }

    pub async fn save_transport(&self, uses_own_authority: bool) -> Result<()> {
        let transport = uses_own_authority.then(|| OWN_AUTHORITY.to_owned());
        self.execute_unfenced(sql("UPDATE cluster SET transport = ?").bind(transport)).await
    }

    /// The first call makes it.
    pub async fn authority(&self) -> Result<Authority> {
        ensure!(
            self.can_keep_authority().await?,
            "the database is of an earlier release, with no place for an authority; upgrade every resource manager with --plain-http first"
        );
        loop {
            if let Some(stored) = self.of_cluster::<Option<String>>("authority").await? {
                // The parser's own error may quote a key.
                let damaged = |_| anyhow::anyhow!("the stored certificate authority is damaged");
                return serde_json::from_str(&stored).map_err(damaged);
            }
            let keep = sql("UPDATE cluster SET authority = ? WHERE authority IS NULL");
            self.execute_unfenced(keep.bind(to_json(&Authority::generate()?))).await?;
        }
    }

    async fn can_keep_authority(&self) -> Result<bool> {
        let query = self.dialect().select("max(version)", "FROM _sqlx_migrations");
        let [schema]: [u32; 1] = self.reader().await?.one(query).await?;
        Ok(schema >= FIRST_SCHEMA)
    }

    pub(super) async fn execute_unfenced(&self, statement: Statement) -> Result<()> {
        let Database::Postgres(database) = &*self.database else {
            return self.execute(statement).await;
        };
        let mut db = database.begin().await?;
        db.execute(statement).await?;
        db.commit().await
    }
}
