//! A sweep's parameters. Each task's are worked out from its number, so a large sweep costs no memory.

mod rows;

use std::fmt;
use std::str::FromStr;

use creel_common::text::{ParseError, quoted};
use serde::de::{self, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

pub use rows::Rows;

/// The values of one parameter.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Values {
    /// As in `a,b` or `1..3`, unless they came as a list.
    text: Option<String>,
    /// Each with how many values there are up to its end.
    items: Vec<(Item, u64)>,
}

#[derive(Debug, Clone, PartialEq)]
enum Item {
    One(String),
    /// With the digits that each has, where the first is written as in `001`.
    Range {
        first: i64,
        step: i64,
        width: usize,
    },
}

impl Values {
    pub fn count(&self) -> u64 {
        self.items.last().map_or(0, |(_, end)| *end)
    }

    pub fn nth(&self, number: u64) -> String {
        let at = self.items.partition_point(|(_, end)| *end <= number);
        let start = at.checked_sub(1).map_or(0, |before| self.items[before].1);
        match self.items.get(at) {
            Some((Item::Range { first, step, width }, _)) => {
                format!(
                    "{:0width$}",
                    i128::from(*first) + i128::from(*step) * i128::from(number - start)
                )
            }
            Some((Item::One(value), _)) => value.clone(),
            None => String::new(),
        }
    }

    fn push(&mut self, item: Item, count: u64) {
        self.items.push((item, self.count().saturating_add(count)));
    }
}

/// `None` for text that is not numbers with `..` between, such as `../data`.
fn range(text: &str) -> Option<Result<(Item, u64), ParseError>> {
    let parts = Vec::from_iter(text.split("..").map(str::trim));
    let is_number = |part: &&str| part.trim_start_matches(['=', '.']).parse::<f64>().is_ok();
    (parts.len() > 1 && parts.iter().all(is_number)).then_some(())?;
    let numbers: Option<Vec<i64>> = parts.iter().map(|part| part.parse().ok()).collect();
    let (first, last, step) = match numbers.as_deref() {
        Some(&[first, last]) if first <= last => (first, last, 1),
        Some(&[first, last, step]) if first <= last && step > 0 => (first, last, step),
        _ => {
            return Some(Err(ParseError(format!(
                "{} is not a range, which has whole numbers that rise, as in 1..3 or 0..100..10; list other values, with commas between",
                quoted(text)
            ))));
        }
    };
    let width = if parts[0].starts_with('0') { parts[0].len() } else { 0 };
    Some(Ok((
        Item::Range { first, step, width },
        (last.abs_diff(first) / step.unsigned_abs()).saturating_add(1),
    )))
}

impl FromStr for Values {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let mut values = Self { text: Some(text.to_owned()), items: Vec::new() };
        for item in text.split(',').map(str::trim) {
            if item.is_empty() {
                return Err(ParseError(format!(
                    "{} has an empty value; give one such as a,b,c or 1..3",
                    quoted(text)
                )));
            }
            let (item, count) =
                range(item).unwrap_or_else(|| Ok((Item::One(item.to_owned()), 1)))?;
            values.push(item, count);
        }
        Ok(values)
    }
}

impl Serialize for Values {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match &self.text {
            Some(text) => serializer.serialize_str(text),
            None => serializer.collect_seq((0..self.count()).map(|at| self.nth(at))),
        }
    }
}

impl<'de> Deserialize<'de> for Values {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self::default())
    }
}

impl<'de> Visitor<'de> for Values {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list such as [0.1, 0.01], or a string such as \"1..3\"")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Self, E> {
        text.parse().map_err(E::custom)
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut list: A) -> Result<Self, A::Error> {
        use serde_json::Value;
        while let Some(value) = list.next_element()? {
            let text = match value {
                Value::String(text) => text,
                plain @ (Value::Number(_) | Value::Bool(_)) => plain.to_string(),
                _ => {
                    return Err(de::Error::custom(
                        "each value is a string, a number, true or false",
                    ));
                }
            };
            self.push(Item::One(text), 1);
        }
        (self.count() > 0)
            .then_some(self)
            .ok_or_else(|| de::Error::custom("a parameter needs a value"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn all(values: &Values) -> String {
        Vec::from_iter((0..values.count()).map(|at| values.nth(at))).join(" ")
    }

    #[test]
    fn values_are_listed_or_are_ranges_with_both_ends() {
        for (text, expected) in [
            ("0.10, 1e-3", "0.10 1e-3"),
            ("1..3", "1 2 3"),
            ("-1..0,x,0..25..10", "-1 0 x 0 10 20"),
            ("08..10", "08 09 10"),
            ("../data", "../data"),
        ] {
            let values: Values = text.parse().unwrap();
            assert_eq!(all(&values), expected);
            assert_eq!(
                serde_json::from_value::<Values>(serde_json::json!(values)).unwrap(),
                values
            );
        }
        for bad in ["", "a,,b", "3..1", "0.1..0.5", "1..=3", "1...3", "1..5..0"] {
            assert!(bad.parse::<Values>().is_err(), "{bad}");
        }
        let listed: Values = serde_json::from_str(r#"["a,b", "1..3", 1.0, 2, true]"#).unwrap();
        assert_eq!(all(&listed), "a,b 1..3 1.0 2 true");
    }
}
