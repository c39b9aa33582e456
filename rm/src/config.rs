//! The configuration file.

use std::collections::BTreeMap;
use std::path::Path;

use creel_common::document::{Document, DocumentError};
use creel_common::text::{deserialize_parsed, quoted};
use creel_common::time::Span;
use creel_scheduler::Settings;
use serde::{Deserialize, Deserializer, de};

#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    scheduler: Scheduling,
    pub(crate) timeouts: Timeouts,
    queues: BTreeMap<QueuePath, Queue>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Scheduling {
    locality_wait: Option<Span>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Timeouts {
    #[serde(deserialize_with = "timeout")]
    pub node: Span,
    #[serde(deserialize_with = "timeout")]
    pub am: Span,
    #[serde(deserialize_with = "timeout")]
    pub unlaunched: Span,
    /// How long an application's token works after the application has ended.
    #[serde(deserialize_with = "timeout")]
    pub app_token: Span,
}

impl Default for Timeouts {
    fn default() -> Self {
        Self {
            node: Span::from_secs(30),
            am: Span::from_secs(120),
            app_token: Span::from_secs(600),
            unlaunched: Settings::default().unlaunched_timeout,
        }
    }
}

fn timeout<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Span, D::Error> {
    const SHORTEST: Span = Span::from_millis(100);
    let span = Span::deserialize(deserializer)?;
    (span >= SHORTEST)
        .then_some(span)
        .ok_or_else(|| de::Error::custom(format!("a timeout must be at least {SHORTEST}")))
}

/// A queue has no settings. What looks like one may be a child whose path lacks its quotes.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[serde(transparent)]
struct Queue(BTreeMap<QueueSetting, ()>);

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
enum QueueSetting {}

impl<'de> Deserialize<'de> for QueueSetting {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let name = quoted(&String::deserialize(deserializer)?);
        Err(de::Error::custom(format!(
            "{name} is not supported: this version's queues have no settings, and a child is written [queues.\"prod.etl\"]"
        )))
    }
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
struct QueuePath(String);

impl std::str::FromStr for QueuePath {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let path = text.strip_prefix("root.").unwrap_or(text);
        let is_name = |name: &str| {
            !name.is_empty()
                && name != "root"
                && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte))
        };
        if path.len() > 255 || !path.split('.').all(is_name) {
            return Err(format!(
                "{} is not a queue's path: join names of letters, digits, `_` and `-` with dots, \
                 in 255 characters at most, and name no queue `root`",
                quoted(text)
            ));
        }
        Ok(Self(path.to_owned()))
    }
}

impl<'de> Deserialize<'de> for QueuePath {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserialize_parsed(deserializer)
    }
}

impl Config {
    pub fn load(path: &Path) -> Result<Self, DocumentError> {
        Document::read(path)?.parse()
    }

    pub(crate) fn settings(&self) -> Settings {
        let defaults = Settings::default();
        let queues: Vec<String> = self.queues.keys().map(|path| path.0.clone()).collect();
        Settings {
            locality_wait: self.scheduler.locality_wait.unwrap_or(defaults.locality_wait),
            unlaunched_timeout: self.timeouts.unlaunched,
            queues: if queues.is_empty() { defaults.queues } else { queues },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<Config, DocumentError> {
        Document::new("creel.toml".to_owned(), text).parse()
    }

    const FILE: &str = "[scheduler]\nlocality_wait = \"500ms\"\n\n[timeouts]\nam = \"1m\"\n\n[queues.dev]\n[queues.\"root.prod.etl\"]\n";

    #[test]
    fn what_is_not_set_keeps_its_default() {
        let config = parse(FILE).unwrap();
        assert_eq!(config.timeouts, Timeouts { am: Span::from_secs(60), ..Timeouts::default() });
        assert_eq!(config.settings().locality_wait, Span::from_millis(500));
        assert_eq!(config.settings().queues, ["dev", "prod.etl"]);
        assert_eq!(parse("").unwrap().settings(), Settings::default());
    }

    #[test]
    fn a_file_saved_on_windows_reads_the_same() {
        let saved = format!("\u{feff}{}", FILE.replace('\n', "\r\n"));
        assert_eq!(parse(&saved).unwrap(), parse(FILE).unwrap());
    }

    #[test]
    fn a_mistake_is_reported_with_its_line_and_its_cure() {
        for (text, line, cure) in [
            (
                "\n[scheduler]\nlocality_wiat = \"1s\"",
                "line 3: scheduler.locality_wiat",
                "did you mean `locality_wait`?",
            ),
            ("[timeouts]\nnode = 30", "line 2: timeouts.node", "a string such as \"3s\""),
            ("[timeouts]\nnode = \"0s\"", "line 2: timeouts.node", "at least 100ms"),
            ("[queues.prod]\nweight = 3", "line 2: queues.prod.weight", "not supported"),
            ("[queues.prod.etl]", "line 1", "[queues.\"prod.etl\"]"),
            ("[queues.\"a b\"]", "line 1", "not a queue's path"),
            ("\n\n[timeouts", "line 3", "]"),
        ] {
            let message = parse(text).unwrap_err().to_string();
            assert!(message.contains(line) && message.contains(cure), "{message}");
        }
    }
}
