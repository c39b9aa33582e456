//! Readings of each account's usage, and what it held on each day.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use creel_common::resources::ResourceSeconds;
use creel_common::time::{Day, Timestamp};
use creel_scheduler::{Account, Journal, UsageReading};

use super::Store;
use super::database::{Db, sql};
use super::documents::{from_json, to_json};
use super::rows::{account_key, parse_account};
use super::tables::{Kind, row, select, write};
use super::tallies::StoredHeld;

row!(ReadingRow in "usage_readings", Kind::Replaced, {
    account: String,
    figures: String,
});

row!(DayRow in "daily_usage", Kind::Replaced, {
    day_account: String,
    held: String,
});

/// Its time, and what it had held ever, that day and lately.
type StoredReading = (u64, StoredHeld, StoredHeld, StoredHeld);

/// Days are listed in the order of these.
pub fn day_key(day: Day, account: &Account) -> String {
    format!("{day} {}", account_key(account))
}

pub(super) async fn write_usage(db: &mut Db<'_>, journal: &Journal) -> Result<()> {
    let Some(read_at) = journal.usage_read_at else { return Ok(()) };
    let reading = |(account, it): (&Account, &UsageReading)| {
        let stored: StoredReading =
            (it.at.0, (&it.ever).into(), (&it.that_day).into(), (&it.lately).into());
        ReadingRow { account: account_key(account), figures: to_json(&stored) }
    };
    write(db, journal.usage_readings.iter().map(reading)).await?;
    let day = |((day, account), held): (&(Day, Account), &ResourceSeconds)| DayRow {
        day_account: day_key(*day, account),
        held: to_json(&StoredHeld::from(held)),
    };
    write(db, journal.daily_usage.iter().map(day)).await?;
    db.execute(sql("UPDATE cluster SET usage_read_at = ?").bind(read_at.0.cast_signed())).await?;
    Ok(())
}

impl Store {
    /// As a journal to recover from.
    pub(super) async fn usage_readings(&self) -> Result<Journal> {
        let usage_read_at = self.of_cluster::<Option<u64>>("usage_read_at").await?.map(Timestamp);
        let mut usage_readings = BTreeMap::new();
        let rows = self.reader().await?.all(select::<ReadingRow>(self.dialect())).await?;
        for ReadingRow { account, figures } in rows {
            let (at, ever, that_day, lately): StoredReading = from_json(&figures)?;
            let [ever, that_day, lately] = [ever, that_day, lately].map(Into::into);
            let reading = UsageReading { at: Timestamp(at), ever, that_day, lately };
            usage_readings.insert(parse_account(&account)?, reading);
        }
        Ok(Journal { usage_read_at, usage_readings, ..Journal::default() })
    }

    /// The first `limit` whose [`day_key`]s lie between these two.
    pub async fn daily_usage(
        &self,
        (after, before): (&str, &str),
        limit: usize,
    ) -> Result<Vec<(Day, Account, ResourceSeconds)>> {
        let mut query = select::<DayRow>(self.dialect());
        query.push("WHERE day_account > ").push_bind(after);
        query.push(" AND day_account < ").push_bind(before);
        query.push(format_args!(" ORDER BY day_account LIMIT {limit}"));
        let record = |DayRow { day_account, held }| {
            let (day, account) = day_account.split_once(' ').context("a stored day is damaged")?;
            Ok((day.parse()?, parse_account(account)?, from_json::<StoredHeld>(&held)?.into()))
        };
        self.reader().await?.all(query).await?.into_iter().map(record).collect()
    }
}
