//! Users' secrets, which arrive here encrypted.

use anyhow::Result;
use creel_common::names::UserName;
use creel_common::secrets::SecretName;
use creel_common::time::Timestamp;
use creel_scheduler::AuditRecord;

use super::Store;
use super::database::sql;
use super::documents::to_json;

pub struct SealedSecret {
    pub name: SecretName,
    pub sealed: String,
    pub set_at: Timestamp,
}

impl Store {
    /// In order of their names. With no `names`, it gives all of the user's.
    pub async fn secrets(
        &self,
        user: &UserName,
        names: Option<&[SecretName]>,
    ) -> Result<Vec<SealedSecret>> {
        let query =
            self.dialect().select("name, sealed, set_at", "FROM secrets WHERE user_name = ?");
        let mut query = query.bind(user.as_str());
        if let Some(names) = names {
            query.push(" AND ").push_with(self.dialect().is_among_texts("name"), to_json(&names));
        }
        let secret =
            |(name, sealed, set_at)| SealedSecret { name, sealed, set_at: Timestamp(set_at) };
        let mut all =
            Vec::from_iter(self.reader().await?.all(query).await?.into_iter().map(secret));
        all.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(all)
    }

    /// `None` removes it. False, with nothing changed, if there was none to remove, or if the user
    /// would have more than `most`.
    pub async fn set_secret(
        &self,
        (user, name): (&UserName, &SecretName),
        sealed: Option<String>,
        most: usize,
        audit: AuditRecord,
        now: Timestamp,
    ) -> Result<bool> {
        let mut writer = self.writer().await;
        let mut db = writer.begin().await?;
        let remove = sql("DELETE FROM secrets WHERE user_name = ? AND name = ?");
        let mut is_done = db.execute(remove.bind(user.as_str()).bind(name.as_str())).await? > 0;
        if let Some(sealed) = sealed {
            let add = sql("INSERT INTO secrets VALUES (?, ?, ?, ?)").bind(user.as_str());
            db.execute(add.bind(name.as_str()).bind(sealed).bind(now.0.cast_signed())).await?;
            let count = db.dialect().select("count(*)", "FROM secrets WHERE user_name = ?");
            is_done = db.one::<[usize; 1]>(count.bind(user.as_str())).await?[0] <= most;
        }
        if !is_done {
            return db.roll_back().await.map(|()| false);
        }
        super::audit::append(&mut db, &[audit], now).await?;
        db.commit().await.map(|()| true)
    }
}
