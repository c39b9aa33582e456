//! Issued tokens, without their secrets.

use anyhow::Result;
use creel_common::time::Timestamp;
use creel_common::wire::TokenInfo;
use creel_scheduler::AuditRecord;

use super::Store;
use super::database::sql;
use super::documents::{from_nullable, to_json};
use super::tables::{Kind, row, select, write};

row!(TokenRow in "tokens", Kind::Replaced, {
    id: String,
    role: String,
    user_name: Option<String>,
    created_at: i64,
    expires_at: Option<i64>,
    revoked_at: Option<i64>,
    may_act_for: Option<String>,
    suspended_at: Option<i64>,
});

impl Store {
    pub async fn save_tokens(
        &self,
        tokens: &[TokenInfo],
        audits: &[AuditRecord],
        now: Timestamp,
    ) -> Result<()> {
        let stored = |time: Timestamp| time.0.cast_signed();
        let row = |token: &TokenInfo| TokenRow {
            id: token.id.clone(),
            role: token.role.to_string(),
            user_name: token.user.as_ref().map(ToString::to_string),
            created_at: stored(token.created_at),
            expires_at: token.expires_at.map(stored),
            revoked_at: token.revoked_at.map(stored),
            suspended_at: token.suspended_at.map(stored),
            may_act_for: (!token.may_act_for.is_empty()).then(|| to_json(&token.may_act_for)),
        };
        let mut writer = self.writer().await;
        let mut db = writer.begin().await?;
        write(&mut db, tokens.iter().map(row)).await?;
        super::audit::append(&mut db, audits, now).await?;
        db.commit().await
    }

    pub async fn forget_tokens(&self, ids: &[String]) -> Result<()> {
        let forget = format!("DELETE FROM tokens WHERE {}", self.dialect().is_among_texts("id"));
        self.execute(sql(forget).bind(to_json(&ids))).await
    }

    pub async fn tokens(&self) -> Result<Vec<TokenInfo>> {
        let time = |stored: i64| Timestamp(stored.cast_unsigned());
        let token = |row: TokenRow| {
            Ok(TokenInfo {
                id: row.id,
                role: row.role.parse()?,
                user: row.user_name.as_deref().map(str::parse).transpose()?,
                created_at: time(row.created_at),
                expires_at: row.expires_at.map(time),
                revoked_at: row.revoked_at.map(time),
                suspended_at: row.suspended_at.map(time),
                may_act_for: from_nullable(row.may_act_for)?.unwrap_or_default(),
            })
        };
        let rows = self.reader().await?.all(select::<TokenRow>(self.dialect())).await?;
        rows.into_iter().map(token).collect()
    }
}
