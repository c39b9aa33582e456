//! Reads a file that a person wrote, in TOML or JSON. A mistake is reported with its line and column.

use std::fmt;
use std::io::Read;
use std::path::Path;

use serde::Deserializer;
use serde::de::{
    self, DeserializeOwned, DeserializeSeed, IgnoredAny, MapAccess, SeqAccess, Visitor,
};

use crate::input::{explain, parse_json};
use crate::problem::Problem;
use crate::scanner::line_and_column;

const MAX_FILE_BYTES: u64 = 4 << 20;

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct DocumentError(String);

pub struct Document {
    name: String,
    text: String,
}

impl Document {
    pub fn read(path: &Path) -> Result<Self, DocumentError> {
        let name = path.display().to_string();
        let mut text = String::new();
        let bytes = std::fs::File::open(path)
            .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_string(&mut text));
        match bytes {
            Ok(bytes) if bytes as u64 <= MAX_FILE_BYTES => Ok(Self::new(name, &text)),
            Ok(_) => Err(DocumentError(format!(
                "{name} is larger than the limit of {} MiB",
                MAX_FILE_BYTES >> 20
            ))),
            Err(error) => Err(DocumentError(format!("cannot read {name}: {error}"))),
        }
    }

    pub fn new(name: String, text: &str) -> Self {
        // TOML would keep the carriage returns inside a multi-line string, and so in a script.
        Self { name, text: text.trim_start_matches('\u{feff}').replace("\r\n", "\n") }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// For a file in some other format.
    pub fn text(&self) -> &str {
        &self.text
    }

    /// No TOML document starts with a brace.
    fn is_json(&self) -> bool {
        self.name.ends_with(".json") || self.text.trim_start().starts_with('{')
    }

    pub fn parse<T: DeserializeOwned>(&self) -> Result<T, DocumentError> {
        self.parse_advising(|problem| problem)
    }

    /// Likewise, where `advise` may add what it knows of a mistake.
    pub fn parse_advising<T: DeserializeOwned>(
        &self,
        advise: impl Fn(Problem) -> Problem,
    ) -> Result<T, DocumentError> {
        if self.is_json() {
            let place = serde_json::from_str::<T>(&self.text).err().map(place_in_json);
            return parse_json(self.text.as_bytes())
                .map_err(|problem| self.error_at(place, &advise(problem)));
        }
        let table = toml::Deserializer::parse(&self.text).map_err(|error| {
            self.error_at(self.place_in_toml(&error), &explain("", error.message()))
        })?;
        serde_path_to_error::deserialize(table).map_err(|error| {
            self.error_at(
                self.place_in_toml(error.inner()),
                &advise(explain(&error.path().to_string(), error.inner().message())),
            )
        })
    }

    /// The error for a problem that was found after parsing, at the place of its field. A key
    /// with dots in it is in double quotes there.
    pub fn locate(&self, problem: &Problem) -> DocumentError {
        let parts = problem.field.iter().flat_map(|field| field.split('"').enumerate());
        let steps: Vec<&str> = parts
            .flat_map(|(at, part)| part.split(move |c| at % 2 == 0 && ".[]".contains(c)))
            .filter(|step| !step.is_empty())
            .collect();
        // Both parsers say where an error arose, so one is raised on arriving at the field.
        let place = if self.is_json() {
            FailAt(&steps)
                .deserialize(&mut serde_json::Deserializer::from_str(&self.text))
                .err()
                .map(place_in_json)
        } else {
            toml::Deserializer::parse(&self.text)
                .and_then(|table| FailAt(&steps).deserialize(table))
                .err()
                .and_then(|error| self.place_in_toml(&error))
        };
        self.error_at(place, problem)
    }

    fn place_in_toml(&self, error: &toml::de::Error) -> Option<Place> {
        Some(line_and_column(self.text.get(..error.span()?.start)?))
    }

    fn error_at(&self, place: Option<Place>, problem: &Problem) -> DocumentError {
        let (line, column) = place.unwrap_or((1, 1));
        DocumentError(format!("{}, line {line}, column {column}: {problem}", self.name))
    }
}

type Place = (usize, usize);

fn place_in_json(error: serde_json::Error) -> Place {
    (error.line(), error.column().max(1))
}

/// Follows a path of keys and positions as far as the document has it, and fails there.
struct FailAt<'a>(&'a [&'a str]);

impl<'de> DeserializeSeed<'de> for FailAt<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for FailAt<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("nothing")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        while let [step, rest @ ..] = self.0
            && let Some(key) = map.next_key::<String>()?
        {
            if key == *step {
                map.next_value_seed(FailAt(rest))?
            } else {
                map.next_value::<IgnoredAny>().map(drop)?
            }
        }
        Err(de::Error::custom("here"))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        if let [step, rest @ ..] = self.0 {
            for _ in 0..step.parse().unwrap_or(0) {
                items.next_element::<IgnoredAny>()?;
            }
            items.next_element_seed(FailAt(rest))?;
        }
        Err(de::Error::custom("here"))
    }
}
