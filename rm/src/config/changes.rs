//! The settings in which two files differ, as they are written.

use std::collections::{BTreeMap, BTreeSet};

use creel_common::document::{Document, DocumentError};
use creel_common::wire::SettingChange;
use serde_json::Value;

use super::Config;

impl Config {
    pub(crate) fn changes_since(&self, last: &Self) -> Result<Vec<SettingChange>, DocumentError> {
        let (before, after) = (last.written()?, self.written()?);
        let settings = BTreeSet::from_iter(before.keys().chain(after.keys()));
        let changes = settings.into_iter().map(|setting| SettingChange {
            setting: setting.clone(),
            before: before.get(setting).cloned(),
            after: after.get(setting).cloned(),
        });
        Ok(changes.filter(|change| change.before != change.after).collect())
    }

    fn written(&self) -> Result<BTreeMap<String, Value>, DocumentError> {
        let mut settings = BTreeMap::new();
        let tables: BTreeMap<String, Value> =
            Document::new("the configuration".to_owned(), &self.text).parse()?;
        tables.into_iter().for_each(|(key, value)| flatten(key, value, &mut settings));
        Ok(settings)
    }
}

fn flatten(path: String, value: Value, settings: &mut BTreeMap<String, Value>) {
    match value {
        // An empty table is a setting too, as in `user_weights = {}`.
        Value::Object(table) if !table.is_empty() => {
            table.into_iter().for_each(|(key, it)| flatten(format!("{path}.{key}"), it, settings));
        }
        value => drop(settings.insert(path, value)),
    }
}
