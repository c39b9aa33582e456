//! `constraint` and `prefer`: expressions over the labels of a node and of its resources.

mod parse;

use std::borrow::Cow;
use std::cmp::Ordering;
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use crate::model::labels::{LabelKey, truth};
use crate::model::resources::Resource;
use crate::text::{ParseError, text_value};

/// A name in an expression.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Key {
    pub whole: LabelKey,
    /// For `gpu.name`, the resource and its label. The node's own labels are tried after that.
    pub of_resource: Option<(Resource, LabelKey)>,
}

/// Gives the value of a key, if there is one.
pub trait Values<'a>: Fn(&Key) -> Option<Cow<'a, str>> {}

impl<'a, F: Fn(&Key) -> Option<Cow<'a, str>>> Values<'a> for F {}

#[derive(Debug)]
struct Literal {
    text: String,
    /// `None` for one in quotes, which is only ever text.
    number: Option<f64>,
    /// For `true` or `false` with no quotes, which equals any other spelling of it.
    truth: Option<bool>,
}

/// Keys are positions in [`Compiled::keys`].
#[derive(Debug)]
enum Expression {
    Is(usize),
    In(usize, Vec<Literal>),
    /// True where the value compares to the number in one of these two ways.
    Compare(usize, [Ordering; 2], f64),
    Not(Box<Expression>),
    All(Vec<Expression>),
    Any(Vec<Expression>),
}

#[derive(Debug)]
struct Compiled<T> {
    source: String,
    keys: Vec<Key>,
    root: T,
}

/// A condition that a node, and the devices and cores taken from it, must meet.
#[derive(Debug, Clone)]
pub struct Constraint(Arc<Compiled<Expression>>);

#[derive(Debug)]
enum Ranking {
    /// Of its one key, times this sign.
    Number(f64),
    Condition(Expression),
}

/// One item of `prefer`.
#[derive(Debug, Clone)]
pub struct Preference(Arc<Compiled<Ranking>>);

/// A number, or an amount of memory as MiB.
fn number(text: &str) -> Option<f64> {
    let plain = text.trim().parse::<f64>().ok().filter(|number| number.is_finite());
    let has_unit = text.trim_end().ends_with(|c: char| c.is_ascii_alphabetic())
        && text.starts_with(|c: char| c.is_ascii_digit());
    let memory = || Resource::Memory.parse_amount(text).ok().map(|mebibytes| mebibytes as f64);
    plain.or_else(|| has_unit.then(memory)?)
}

/// Hosts and racks are compared as they are everywhere else.
fn is_same(key: &Key, a: &str, b: &str) -> bool {
    let is_short_for = |short: &str, long: &str| {
        long.split('.').next().is_some_and(|stem| stem.eq_ignore_ascii_case(short))
    };
    match key.whole.as_str() {
        "name" => a.eq_ignore_ascii_case(b) || is_short_for(a, b) || is_short_for(b, a),
        "rack" => a.trim_start_matches('/') == b.trim_start_matches('/'),
        _ => a == b,
    }
}

impl Expression {
    fn holds<'a>(&self, keys: &[Key], values: &impl Values<'a>) -> bool {
        match self {
            Self::Is(key) => values(&keys[*key])
                .is_some_and(|value| truth(&value) != Some(false) && number(&value) != Some(0.0)),
            Self::In(key, literals) => values(&keys[*key]).is_some_and(|value| {
                literals.iter().any(|literal| {
                    is_same(&keys[*key], &literal.text, &value)
                        || literal.number.is_some_and(|wanted| number(&value) == Some(wanted))
                        || literal.truth.is_some_and(|wanted| truth(&value) == Some(wanted))
                })
            }),
            Self::Compare(key, orders, bound) => values(&keys[*key])
                .and_then(|value| number(&value)?.partial_cmp(bound))
                .is_some_and(|order| orders.contains(&order)),
            Self::Not(inner) => !inner.holds(keys, values),
            Self::All(parts) => parts.iter().all(|part| part.holds(keys, values)),
            Self::Any(parts) => parts.iter().any(|part| part.holds(keys, values)),
        }
    }
}

impl Constraint {
    /// The values of which `name` must be one, if it says so and they are only text.
    pub fn names(&self) -> Option<impl Iterator<Item = &str>> {
        let parts = match &self.0.root {
            Expression::All(parts) => parts,
            other => std::slice::from_ref(other),
        };
        let is_text = |it: &Literal| it.number.is_none() && it.truth.is_none();
        parts.iter().find_map(|part| match part {
            Expression::In(key, literals)
                if self.0.keys[*key].whole.as_str() == "name" && literals.iter().all(is_text) =>
            {
                Some(literals.iter().map(|literal| literal.text.as_str()))
            }
            _ => None,
        })
    }

    pub fn keys(&self) -> &[Key] {
        &self.0.keys
    }

    pub fn holds<'a>(&self, values: &impl Values<'a>) -> bool {
        self.0.root.holds(&self.0.keys, values)
    }
}

impl Preference {
    pub fn keys(&self) -> &[Key] {
        &self.0.keys
    }

    /// Higher is better. `None` where it is not met at all, which is worst.
    pub fn score<'a>(&self, values: &impl Values<'a>) -> Option<f64> {
        match &self.0.root {
            Ranking::Number(sign) => Some(sign * number(&values(&self.0.keys[0])?)?),
            Ranking::Condition(condition) => condition.holds(&self.0.keys, values).then_some(0.0),
        }
    }
}

/// An expression is shown, stored and compared as it was written.
macro_rules! as_written {
    ($type:ty, $parse:path) => {
        impl $type {
            /// Its length as written, which is roughly what it costs to evaluate.
            pub fn bytes(&self) -> usize {
                self.0.source.len()
            }
        }

        impl FromStr for $type {
            type Err = ParseError;

            fn from_str(text: &str) -> Result<Self, ParseError> {
                $parse(text).map(|compiled| Self(Arc::new(compiled)))
            }
        }

        impl fmt::Display for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&self.0.source)
            }
        }

        impl PartialEq for $type {
            fn eq(&self, other: &Self) -> bool {
                self.0.source == other.0.source
            }
        }

        impl Eq for $type {}

        impl std::hash::Hash for $type {
            fn hash<H: std::hash::Hasher>(&self, hasher: &mut H) {
                self.0.source.hash(hasher);
            }
        }

        impl Ord for $type {
            fn cmp(&self, other: &Self) -> Ordering {
                self.0.source.cmp(&other.0.source)
            }
        }

        impl PartialOrd for $type {
            fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
                Some(self.cmp(other))
            }
        }
    };
}

as_written!(Constraint, parse::constraint);
as_written!(Preference, parse::preference);
text_value!(
    Constraint,
    "A condition on labels, with `&&`, `||`, `!`, comparisons and `in`.",
    "ssd && zone in [a, b]"
);
text_value!(Preference, "`max(KEY)`, `min(KEY)`, or a condition.", "max(cpu.frequency)");

#[cfg(test)]
mod tests;
