//! The Hadoop tokens that came with applications.

use anyhow::Result;
use creel_common::credentials::fingerprint;
use creel_common::ids::AppId;
use creel_common::time::Timestamp;

use super::Store;
use super::database::sql;

/// One application's use of one token.
pub struct Renewal {
    pub id: String,
    pub app: AppId,
    pub cancels: bool,
    pub renew_at: Timestamp,
}

impl Store {
    /// Each token comes with when it is next to be renewed.
    pub async fn add_renewals(
        &self,
        app: AppId,
        tokens: &[(String, Timestamp)],
        cancels: bool,
    ) -> Result<()> {
        let mut writer = self.writer().await;
        let mut db = writer.begin().await?;
        for (token, time) in tokens {
            let add =
                sql("INSERT INTO renewals VALUES (?, ?, ?, ?, ?) ON CONFLICT (id, app) DO NOTHING");
            let add =
                add.bind(fingerprint(token.as_bytes())).bind(app.to_string()).bind(token.as_str());
            db.execute(add.bind(i64::from(cancels)).bind(time.0.cast_signed())).await?;
        }
        db.commit().await
    }

    /// Those of one token are together.
    pub async fn renewals(&self) -> Result<Vec<Renewal>> {
        let query =
            self.dialect().select("id, app, cancels, renew_at", "FROM renewals ORDER BY id");
        let renewal = |(id, app, cancels, time): (_, _, u8, _)| Renewal {
            id,
            app,
            cancels: cancels != 0,
            renew_at: Timestamp(time),
        };
        Ok(self.reader().await?.all(query).await?.into_iter().map(renewal).collect())
    }

    pub async fn token_to_renew(&self, id: &str) -> Result<String> {
        let query = self.dialect().select("token", "FROM renewals WHERE id = ? LIMIT 1");
        self.reader().await?.one(query.bind(id)).await.map(|[token]: [String; 1]| token)
    }

    pub async fn put_off_renewal(&self, id: &str, until: Timestamp) -> Result<()> {
        let update = sql("UPDATE renewals SET renew_at = ? WHERE id = ?");
        self.execute(update.bind(until.0.cast_signed()).bind(id)).await
    }

    /// If it wanted the token kept, then so it is, whatever the token's other applications want.
    pub async fn forget_renewal(&self, Renewal { id, app, cancels, .. }: &Renewal) -> Result<()> {
        if !cancels {
            self.execute(sql("UPDATE renewals SET cancels = 0 WHERE id = ?").bind(id.as_str()))
                .await?;
        }
        let forget = sql("DELETE FROM renewals WHERE id = ? AND app = ?");
        self.execute(forget.bind(id.as_str()).bind(app.to_string())).await
    }
}
