//! Reads a file that a person wrote, in TOML or JSON. A mistake is reported with its line and column.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::fmt;
use std::io::Read;
use std::path::Path;

use encoding_rs::Encoding;
use serde::Deserializer;
use serde::de::{
    self, DeserializeOwned, DeserializeSeed, IgnoredAny, MapAccess, SeqAccess, Visitor,
};

use crate::text::input::{explain, parse_json};
use crate::text::problem::Problem;
use crate::text::quoted;
use crate::text::scanner::line_and_column;

const MAX_FILE_BYTES: u64 = 4 << 20;
/// What web pages and word processors put for spaces and quotes.
const PASTED: [char; 5] = ['\u{a0}', '‘', '’', '“', '”'];
const SAVE_AS_UTF_8: &str =
    "save the file as UTF-8, in an editor or with `iconv -f ENCODING -t UTF-8`";

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct DocumentError(String);

pub struct Document {
    name: String,
    text: String,
}

impl Document {
    /// The file is in UTF-8, or starts with the byte order mark of UTF-8 or UTF-16.
    pub fn read(path: &Path) -> Result<Self, DocumentError> {
        Self::read_declaring(path, |_| None)
    }

    /// For a kind of file that a program writes, and that may be larger.
    pub fn read_up_to(path: &Path, most_bytes: u64) -> Result<Self, DocumentError> {
        Self::load(path, most_bytes, |_| None)
    }

    /// For a format such as XML, in whose bytes `declared` may find the name of their encoding.
    /// A byte order mark overrules that.
    pub fn read_declaring(
        path: &Path,
        declared: impl FnOnce(&[u8]) -> Option<&[u8]>,
    ) -> Result<Self, DocumentError> {
        Self::load(path, MAX_FILE_BYTES, declared)
    }

    fn load(
        path: &Path,
        most_bytes: u64,
        declared: impl FnOnce(&[u8]) -> Option<&[u8]>,
    ) -> Result<Self, DocumentError> {
        let name = path.display().to_string();
        let mut bytes = Vec::new();
        std::fs::File::open(path)
            .and_then(|file| file.take(most_bytes + 1).read_to_end(&mut bytes))
            .map_err(|error| DocumentError(format!("cannot read {name}: {error}")))?;
        if bytes.len() as u64 > most_bytes {
            let limit = most_bytes >> 20;
            return Err(DocumentError(format!("{name} is larger than the limit of {limit} MiB")));
        }
        Self::decode(name, &bytes, declared(&bytes).unwrap_or(b"UTF-8"))
    }

    fn decode(name: String, bytes: &[u8], label: &[u8]) -> Result<Self, DocumentError> {
        let Some(encoding) = Encoding::for_label_no_replacement(label) else {
            let label = label.escape_ascii();
            return Err(DocumentError(format!(
                "{name}, line 1: the encoding \"{label}\" is not known; {SAVE_AS_UTF_8}"
            )));
        };
        // A declaration that could be read as ASCII is not in UTF-16, whatever it says.
        let (text, encoding, is_malformed) = encoding.output_encoding().decode(bytes);
        // UTF-16 without its mark, and UTF-32, decode without an error, but are full of NULs.
        let Some(at) = text.find(|c| c == '\0' || is_malformed && c == char::REPLACEMENT_CHARACTER)
        else {
            return Ok(Self::new(name, &text));
        };
        let (line, column) = line_and_column(&text[..at]);
        let fault = if text[at..].starts_with('\0') {
            "this is a NUL, so the file is damaged, or is in UTF-32, or in UTF-16 with no byte order mark"
                .to_owned()
        } else {
            format!("this is not {}", encoding.name())
        };
        Err(DocumentError(format!(
            "{name}, line {line}, column {column}: {fault}; {SAVE_AS_UTF_8}"
        )))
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

    /// Parses the document, and lets `advise` add what it knows of a mistake.
    pub fn parse_advising<T: DeserializeOwned>(
        &self,
        advise: impl Fn(Problem) -> Problem,
    ) -> Result<T, DocumentError> {
        if self.is_json() {
            let place = serde_json::from_str::<T>(&self.text).err().map(place_in_json);
            let value = parse_json(self.text.as_bytes())
                .map_err(|problem| self.error_at(place, &advise(problem)))?;
            let mut again = serde_json::Deserializer::from_str(&self.text);
            let repeated = RefCell::new(None);
            let place = UniqueKeys(&repeated).deserialize(&mut again).err().map(place_in_json);
            let Some(key) = repeated.into_inner() else { return Ok(value) };
            let problem = explain("", &format!("{} is given twice", quoted(&key)));
            return Err(self.error_at(place, &problem));
        }
        let table = toml::Deserializer::parse(&self.text).map_err(|error| {
            let place = self.place_in_toml(&error);
            let line = place.and_then(|(line, _)| self.text.lines().nth(line - 1));
            let advice = if line.is_some_and(|line| line.contains(PASTED)) {
                "; the line has a no-break space or a curly quote, so type those again"
            } else {
                ""
            };
            self.error_at(place, &explain("", &format!("{}{advice}", error.message())))
        })?;
        serde_path_to_error::deserialize(table).map_err(|error| {
            let problem = explain(&error.path().to_string(), error.inner().message());
            self.error_at(self.place_in_toml(error.inner()), &advise(problem))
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
            let mut json = serde_json::Deserializer::from_str(&self.text);
            FailAt(&steps).deserialize(&mut json).err().map(place_in_json)
        } else {
            let table = toml::Deserializer::parse(&self.text);
            let error = table.and_then(|table| FailAt(&steps).deserialize(table)).err();
            error.and_then(|error| self.place_in_toml(&error))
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

/// Fails at the first key that an object has twice, and notes it. A map would keep only the last.
#[derive(Clone, Copy)]
struct UniqueKeys<'a>(&'a RefCell<Option<String>>);

impl<'de> DeserializeSeed<'de> for UniqueKeys<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

macro_rules! pass_over {
    ($($visit:ident($($type:ty)?)),+) => {$(
        fn $visit<E>(self $(, _: $type)?) -> Result<(), E> {
            Ok(())
        }
    )+};
}

impl<'de> Visitor<'de> for UniqueKeys<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("JSON")
    }

    pass_over!(
        visit_unit(),
        visit_bool(bool),
        visit_i64(i64),
        visit_u64(u64),
        visit_f64(f64),
        visit_str(&str)
    );

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        let mut keys = BTreeSet::new();
        while let Some(key) = map.next_key::<String>()? {
            if let Some(key) = keys.replace(key) {
                self.0.replace(Some(key));
                return Err(de::Error::custom("here"));
            }
            map.next_value_seed(self)?;
        }
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        while items.next_element_seed(self)?.is_some() {}
        Ok(())
    }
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

#[cfg(test)]
mod tests {
    use super::*;

    const TEXT: &str = "a = 1\r\nb = \"é\"\r\n";

    fn read(bytes: &[u8], declared: Option<&'static str>) -> Result<String, String> {
        let document =
            Document::decode("f".to_owned(), bytes, declared.unwrap_or("UTF-8").as_bytes());
        document.map(|it| it.text).map_err(|error| error.0)
    }

    fn utf_16(text: &str, bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
        text.encode_utf16().flat_map(bytes).collect()
    }

    #[test]
    fn a_file_with_a_byte_order_mark_or_a_declared_encoding_reads_as_a_clean_one_does() {
        let marked = format!("\u{feff}{TEXT}");
        for (bytes, declared) in [
            (marked.clone().into_bytes(), None),
            (utf_16(&marked, u16::to_le_bytes), None),
            (utf_16(&marked, u16::to_be_bytes), None),
            (b"a = 1\nb = \"\xe9\"\n".into(), Some("ISO-8859-1")),
            (TEXT.into(), Some("UTF-16")),
        ] {
            assert_eq!(read(&bytes, declared).unwrap(), "a = 1\nb = \"é\"\n");
        }
    }

    #[test]
    fn a_repeated_key_and_a_pasted_space_are_named() {
        for (text, expected) in [
            (
                "{\"z\": [1, 1.5, null, {\"a\": {},\n\"a\": {}}]}",
                "line 2, column 3: \"a\" is given twice",
            ),
            ("a =\u{a0}\"x\"", "no-break space"),
        ] {
            let refusal =
                Document::new("f".to_owned(), text).parse::<serde_json::Value>().unwrap_err();
            assert!(refusal.0.contains(expected), "{refusal}");
        }
    }

    #[test]
    fn any_other_file_that_is_not_utf_8_is_refused_with_its_line() {
        let utf_32 =
            format!("\u{feff}{TEXT}").chars().flat_map(|c| (c as u32).to_le_bytes()).collect();
        for (bytes, declared, expected) in [
            (b"a = 1\nb = \"\xe9\"\n".into(), None, "line 2, column 6: this is not UTF-8"),
            (b"\xff\xfea\0\n\0b".into(), None, "line 2, column 1: this is not UTF-16LE"),
            (utf_16("a = 1", u16::to_le_bytes), None, "line 1, column 2: this is a NUL"),
            (utf_32, None, "line 1, column 1: this is a NUL"),
            (TEXT.into(), Some("EBCDIC"), "line 1: the encoding \"EBCDIC\" is not known"),
        ] {
            let refusal = read(&bytes, declared).unwrap_err();
            assert!(
                refusal.contains(expected) && refusal.contains("save the file as UTF-8"),
                "{refusal}"
            );
        }
    }
}
