//! Labels: the `key=value` pairs that describe a node or a device.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use utoipa::openapi::{ObjectBuilder, RefOr, Schema, Type};

use crate::names::fold_case;
use crate::text::{ParseError, check_word, checked_name, refuse};

const MAX_LABELS: usize = 256;
const MAX_VALUE_BYTES: usize = 4096;

/// A label's key in lower case, which is how keys are compared.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LabelKey(Arc<str>);

impl FromStr for LabelKey {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        check_word("a label key", text, 128, "/._-")?;
        Ok(Self(fold_case(text).into()))
    }
}

checked_name!(LabelKey, "A label's key. Case is ignored.", "ssd");

#[derive(Debug, Clone, PartialEq, Eq)]
struct Label {
    key_as_written: String,
    value: String,
}

/// A set of labels that is cheap to clone. Keys keep their spelling and match in any case.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Labels(Arc<BTreeMap<LabelKey, Label>>);

impl Labels {
    pub fn new<K: Into<String>, V: Into<String>>(
        pairs: impl IntoIterator<Item = (K, V)>,
    ) -> Result<Self, ParseError> {
        let mut labels = BTreeMap::new();
        for (key, value) in pairs {
            let label = Label { key_as_written: key.into(), value: value.into() };
            let key: LabelKey = label.key_as_written.parse()?;
            if label.value.len() > MAX_VALUE_BYTES || label.value.contains('\0') {
                refuse!(
                    "the value of label {key} must have no NUL and at most {MAX_VALUE_BYTES} bytes"
                );
            }
            if labels.insert(key.clone(), label).is_some() {
                refuse!("label {key} is given twice; keys ignore case");
            }
            if labels.len() > MAX_LABELS {
                refuse!("the limit is {MAX_LABELS} labels");
            }
        }
        Ok(Self(Arc::new(labels)))
    }

    /// Reads `KEY=VALUE` items, where a bare `KEY` means `true`.
    pub fn from_flags<'a>(flags: impl IntoIterator<Item = &'a str>) -> Result<Self, ParseError> {
        Self::new(flags.into_iter().map(|flag| flag.split_once('=').unwrap_or((flag, "true"))))
    }

    pub fn get(&self, key: &LabelKey) -> Option<&str> {
        self.0.get(key).map(|label| label.value.as_str())
    }

    pub fn keys(&self) -> impl Iterator<Item = &LabelKey> {
        self.0.keys()
    }

    /// Each key as it was written, with its value.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.values().map(|label| (label.key_as_written.as_str(), label.value.as_str()))
    }
}

impl fmt::Display for Labels {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pairs: Vec<String> = self.iter().map(|(key, value)| format!("{key}={value}")).collect();
        f.pad(&pairs.join(", "))
    }
}

impl Serialize for Labels {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.iter())
    }
}

impl<'de> Deserialize<'de> for Labels {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::new(BTreeMap::<String, String>::deserialize(deserializer)?).map_err(de::Error::custom)
    }
}

impl utoipa::PartialSchema for Labels {
    fn schema() -> RefOr<Schema> {
        ObjectBuilder::new()
            .description(Some("Text values by key. Keys match without regard to case."))
            .additional_properties(Some(ObjectBuilder::new().schema_type(Type::String)))
            .into()
    }
}

impl utoipa::ToSchema for Labels {}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_keep_their_spelling_and_match_in_any_case() {
        let labels = Labels::from_flags(["Rack_ID=a=b", "ssd"]).unwrap();
        assert_eq!(labels.get(&"RACK_id".parse().unwrap()), Some("a=b"));
        assert_eq!(serde_json::to_string(&labels).unwrap(), r#"{"Rack_ID":"a=b","ssd":"true"}"#);
        assert!(Labels::from_flags(["ssd", "SSD=no"]).is_err());
    }
}
