//! Labels: the `key=value` pairs that describe a node or a device.

mod text;

use std::borrow::Borrow;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use smol_str::SmolStr;
use utoipa::openapi::{ObjectBuilder, RefOr, Schema, Type};

pub(crate) use text::truth;

use crate::model::names::fold_case;
use crate::text::{ParseError, check_word, checked_name, quoted, refuse};

const MAX_LABELS: usize = 256;
const MAX_KEY_BYTES: usize = 128;
const MAX_VALUE_BYTES: usize = 4096;

/// A label's key in lower case, which is how keys are compared.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LabelKey(SmolStr);

impl FromStr for LabelKey {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        check_word("a label key", text, MAX_KEY_BYTES, "/._-")?;
        Ok(Self(fold_case(text).into()))
    }
}

impl Borrow<str> for LabelKey {
    fn borrow(&self) -> &str {
        &self.0
    }
}

checked_name!(LabelKey, "A label's key. Case is ignored.", "ssd");

#[derive(Debug, Clone, PartialEq, Eq)]
struct Label {
    key_as_written: SmolStr,
    value: SmolStr,
}

/// A set of labels that is cheap to clone. Keys keep their spelling and match in any case.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Labels(Option<Arc<BTreeMap<LabelKey, Label>>>);

impl Labels {
    fn of(labels: BTreeMap<LabelKey, Label>) -> Self {
        Self((!labels.is_empty()).then(|| Arc::new(labels)))
    }

    fn map(&self) -> &BTreeMap<LabelKey, Label> {
        static NONE: BTreeMap<LabelKey, Label> = BTreeMap::new();
        self.0.as_deref().unwrap_or(&NONE)
    }

    pub fn new<K: Into<String>, V: Into<String>>(
        pairs: impl IntoIterator<Item = (K, V)>,
    ) -> Result<Self, ParseError> {
        let mut labels = BTreeMap::new();
        for (key, value) in pairs {
            let label = Label { key_as_written: key.into().into(), value: value.into().into() };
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
        Ok(Self::of(labels))
    }

    /// Reads `KEY=VALUE` items, where a bare `KEY` means `true`.
    pub fn from_flags<'a>(flags: impl IntoIterator<Item = &'a str>) -> Result<Self, ParseError> {
        let read = |flag| match text::item(flag)? {
            item if item.has_comment => refuse!(
                "{} has a comment; if that is part of the value, put the value in quotes",
                quoted(flag)
            ),
            item => Ok((item.key, item.value)),
        };
        Self::new(flags.into_iter().map(read).collect::<Result<Vec<_>, ParseError>>()?)
    }

    /// Reads such items, one to a line, with blank lines and `#` comments.
    pub fn from_lines(text: &str) -> Result<Self, ParseError> {
        let mut labels = Self::default();
        let lines = text.trim_start_matches('\u{feff}').lines();
        let lines = lines.flat_map(|line| line.trim_end().split('\r')).map(str::trim);
        for (number, line) in (1..).zip(lines) {
            if line.is_empty() || line.starts_with('#') {
                continue;
            }
            labels = text::item(line)
                .and_then(|item| Self::new(labels.iter().chain([(item.key, &*item.value)])))
                .map_err(|error| ParseError(format!("at line {number}: {error}")))?;
        }
        Ok(labels)
    }

    pub fn get(&self, key: &LabelKey) -> Option<&str> {
        self.map().get(key).map(|label| label.value.as_str())
    }

    pub fn is_empty(&self) -> bool {
        self.map().is_empty()
    }

    /// These, with `other` in place of any that have the same keys.
    pub fn overlaid(&self, other: &Self) -> Self {
        if other.is_empty() {
            return self.clone();
        }
        let mut all = self.map().clone();
        all.extend(other.map().clone());
        Self::of(all)
    }

    /// Those that `keeps` agrees to, by key and value.
    pub fn filtered(&self, keeps: impl Fn(&LabelKey, &str) -> bool) -> Self {
        let kept = self.map().iter().filter(|(key, label)| keeps(key, &label.value));
        Self::of(kept.map(|(key, label)| (key.clone(), label.clone())).collect())
    }

    /// Like `get`, for a key that the code itself names, in lower case.
    pub fn named(&self, key: &str) -> Option<&str> {
        self.map().get(key).map(|label| label.value.as_str())
    }

    /// Refuses more than a node or a device may have, which laying sets over each other can give.
    pub fn check_size(&self) -> Result<(), ParseError> {
        if self.map().len() > MAX_LABELS {
            refuse!("the limit is {MAX_LABELS} labels");
        }
        Ok(())
    }

    pub fn keys(&self) -> impl Iterator<Item = &LabelKey> {
        self.map().keys()
    }

    /// Each key as it was written, with its value.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.map().values().map(|label| (label.key_as_written.as_str(), label.value.as_str()))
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

/// Labels as people write them in TOML or JSON. Numbers and booleans are text, and nested keys are
/// joined with dots. A null takes a label away.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct LabelChanges {
    pub set: Labels,
    pub hidden: BTreeSet<LabelKey>,
}

impl LabelChanges {
    pub fn from_value(value: &serde_json::Value) -> Result<Self, ParseError> {
        fn flatten(
            path: &str,
            value: &serde_json::Value,
            pairs: &mut Vec<(String, Option<String>)>,
        ) -> Result<(), ParseError> {
            use serde_json::Value::{Array, Null, Object, String};
            // Early, since every pair repeats the keys above it.
            if path.len() > MAX_KEY_BYTES {
                path.parse::<LabelKey>()?;
            }
            if pairs.len() > MAX_LABELS {
                refuse!("the limit is {MAX_LABELS} labels");
            }
            match value {
                // The TOML parser hands one over as a table with this key.
                Object(inner) if inner.contains_key("$__toml_private_datetime") => {
                    refuse!("label {} is a date or a time; put it in quotes", quoted(path))
                }
                Object(inner) => inner.iter().try_for_each(|(key, value)| {
                    flatten(format!("{path}.{key}").trim_start_matches('.'), value, pairs)
                })?,
                _ if path.is_empty() => {
                    refuse!("labels are an object, such as {{\"zone\": \"a\"}}")
                }
                Array(_) => {
                    refuse!("label {} is a list; give text, a number or a boolean", quoted(path))
                }
                Null => pairs.push((path.to_owned(), None)),
                String(text) => pairs.push((path.to_owned(), Some(text.clone()))),
                other => pairs.push((path.to_owned(), Some(other.to_string()))),
            }
            Ok(())
        }
        let mut pairs = Vec::new();
        flatten("", value, &mut pairs)?;
        let all =
            Labels::new(pairs.iter().map(|(key, value)| (key, value.as_deref().unwrap_or(""))))?;
        let nulls = pairs.iter().filter(|(_, value)| value.is_none()).map(|(key, _)| key.parse());
        let hidden: BTreeSet<LabelKey> = nulls.collect::<Result<_, _>>()?;
        Ok(Self { set: all.filtered(|key, _| !hidden.contains(key)), hidden })
    }

    pub fn is_empty(&self) -> bool {
        self.set.is_empty() && self.hidden.is_empty()
    }

    pub fn applied_to(&self, labels: &Labels) -> Labels {
        labels.filtered(|key, _| !self.hidden.contains(key)).overlaid(&self.set)
    }
}

impl fmt::Display for LabelChanges {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let set = self.set.iter().map(|(key, value)| format!("{key}={value}"));
        let hidden = self.hidden.iter().map(|key| format!("{key} hidden"));
        f.pad(&Vec::from_iter(set.chain(hidden)).join(", "))
    }
}

impl Serialize for LabelChanges {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let set = self.set.iter().map(|(key, value)| (key, Some(value)));
        serializer.collect_map(set.chain(self.hidden.iter().map(|key| (key.as_str(), None))))
    }
}

impl<'de> Deserialize<'de> for LabelChanges {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::from_value(&serde_json::Value::deserialize(deserializer)?).map_err(de::Error::custom)
    }
}

impl utoipa::PartialSchema for LabelChanges {
    fn schema() -> RefOr<Schema> {
        ObjectBuilder::new().description(Some("Values by key. Nested keys are joined with dots, and null hides one of the node's own labels.")).into()
    }
}

impl utoipa::ToSchema for LabelChanges {}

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

    #[test]
    fn random_lines_read_as_they_were_written_and_a_bad_one_is_named() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let pairs = Vec::from_iter((0..random.u8(..6)).map(|at| {
                (format!("k{at}"), random.choice(["", "a=b", "two words", "#é"]).unwrap())
            }));
            let [space, end] =
                [["", " "], ["\n", "\r\n\n# note\n"]].map(|ways| ways[random.usize(..2)]);
            let text: String = pairs
                .iter()
                .map(|(key, value)| format!("{key}{space}={space}{value}{end}"))
                .collect();
            assert_eq!(Labels::from_lines(&text).unwrap(), Labels::new(pairs).unwrap());
            let error = Labels::from_lines(&format!("{text}not a key")).unwrap_err().0;
            assert!(
                error.starts_with(&format!("at line {}:", text.lines().count() + 1)),
                "{error}"
            );
        }
    }
}
