//! The configuration file. Checking, starting and reloading all read it through [`Config::load`].

mod changes;
mod safeguards;

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroU32;
use std::path::{Path, PathBuf};

use creel_common::access::Principal;
use creel_common::credentials::fingerprint;
use creel_common::document::{Document, DocumentError};
use creel_common::labels::LabelKey;
use creel_common::lifecycle::Warning;
use creel_common::names::{GroupName, UserName};
use creel_common::problem::{Code, Problem};
use creel_common::resources::Resource;
use creel_common::sharing::{Partition, PlacementPolicy};
use creel_common::text::{deserialize_parsed, quoted};
use creel_common::time::Span;
use creel_scheduler::{PartitionSettings, QueueRule, QueueSettings, Settings, queue_field};
use nix::unistd::Group;
use serde::{Deserialize, Deserializer, de};
use serde_json::Value;

use crate::store::Declared;

/// Settings that have been checked.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Config {
    /// The file, for reloading.
    pub(crate) path: Option<PathBuf>,
    pub(crate) text: String,
    /// Its operator has confirmed whatever it drops.
    pub(crate) is_accepted: bool,
    pub(crate) declares_queues: bool,
    pub(crate) settings: Settings,
    pub(crate) timeouts: Timeouts,
    pub(crate) retention: Retention,
    pub(crate) storage: Storage,
    pub(crate) metrics: MetricsAccess,
    pub yarn: Yarn,
    pub(crate) kerberos: Kerberos,
    pub(crate) groups: BTreeMap<GroupName, Vec<UserName>>,
    /// What works, but perhaps not as meant.
    pub warnings: Vec<Warning>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct File {
    scheduler: Scheduling,
    timeouts: Timeouts,
    retention: Retention,
    storage: Storage,
    metrics: MetricsAccess,
    yarn: Yarn,
    kerberos: Kerberos,
    groups: BTreeMap<GroupName, Vec<UserName>>,
    partitions: BTreeMap<Partition, PartitionSettings>,
    queues: BTreeMap<QueuePath, QueueSettings>,
    queue_rules: Vec<QueueRule>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Scheduling {
    locality_wait: Option<Span>,
    placement: Option<PlacementPolicy>,
    reserve_after: Option<Span>,
    reserve_for: Option<Span>,
    preemption_grace: Option<Span>,
    max_running_apps: Option<NonZeroU32>,
    max_running_apps_per_user: Option<NonZeroU32>,
    usage_half_life: Option<Span>,
    network_levels: Vec<LabelKey>,
    #[serde(deserialize_with = "mebibytes")]
    max_state_per_user: Option<u64>,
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

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct MetricsAccess {
    /// A caller with no token may read what a viewer may.
    pub anonymous_reads: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Yarn {
    /// Over REST, a caller with no token may read what a viewer may.
    pub anonymous_reads: bool,
    /// Over RPC, a client with no token is the user that it claims to be.
    pub trust_user_names: bool,
}

/// The rights of those who sign in by Kerberos, by their users' names. All others are plain users.
#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Kerberos {
    pub admins: BTreeSet<UserName>,
    /// With those that each may act for.
    pub gateways: BTreeMap<UserName, Vec<Principal>>,
}

/// How long finished applications are kept, and how many; and how long events and the audit log are.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Retention {
    #[serde(deserialize_with = "timeout")]
    pub finished_apps: Span,
    pub max_finished_apps: u32,
    #[serde(deserialize_with = "timeout")]
    pub events: Span,
    #[serde(deserialize_with = "timeout")]
    pub audit: Span,
    /// Of an application's stored files and logs, from its end.
    #[serde(deserialize_with = "timeout")]
    pub results: Span,
}

/// How much each user may store.
#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Storage {
    pub max_per_user: Option<Quota>,
    /// Exceptions to that.
    pub users: BTreeMap<UserName, Quota>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Quota {
    pub bytes: u64,
}

impl<'de> Deserialize<'de> for Quota {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        size(deserializer).map(|mib| Self { bytes: mib.saturating_mul(1 << 20) })
    }
}

impl Default for Retention {
    fn default() -> Self {
        const DAY: u64 = 24 * 3600;
        Self {
            finished_apps: Span::from_secs(30 * DAY),
            max_finished_apps: 100_000,
            events: Span::from_secs(DAY),
            audit: Span::from_secs(365 * DAY),
            results: Span::from_secs(30 * DAY),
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

/// In MiB.
fn size<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u64, D::Error> {
    let amount = match Value::deserialize(deserializer)? {
        Value::String(text) => Resource::Memory.parse_amount(&text),
        other => Resource::Memory.parse_amount(&other.to_string()),
    };
    amount.map_err(de::Error::custom)
}

fn mebibytes<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<u64>, D::Error> {
    match size(deserializer)? {
        0 => Err(de::Error::custom(
            "with 0, nobody could submit anything; give a size such as \"2GiB\"",
        )),
        amount => Ok(Some(amount)),
    }
}

/// As it is written, which may be with `root.` before it.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
struct QueuePath(String);

impl QueuePath {
    fn plain(&self) -> &str {
        self.0.strip_prefix("root.").unwrap_or(&self.0)
    }
}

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
        Ok(Self(text.to_owned()))
    }
}

impl<'de> Deserialize<'de> for QueuePath {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserialize_parsed(deserializer)
    }
}

impl Config {
    pub fn load(path: &Path) -> Result<Self, DocumentError> {
        let document = Document::read(path)?;
        Ok(Self {
            path: Some(std::path::absolute(path).unwrap_or_else(|_| path.to_owned())),
            text: document.text().to_owned(),
            ..Self::from_document(&document)?
        })
    }

    /// From the text of one that was loaded before.
    pub(crate) fn of_text(text: &str) -> Result<Self, DocumentError> {
        let document = Document::new("the stored configuration".to_owned(), text);
        Ok(Self { text: text.to_owned(), ..Self::from_document(&document)? })
    }

    /// Confirms what it drops, if `digest` is its own. So a flag that is left in place confirms no other file.
    pub fn accepting(self, digest: Option<&str>) -> Self {
        Self { is_accepted: digest == Some(&self.digest()), ..self }
    }

    pub(crate) fn digest(&self) -> String {
        fingerprint(self.text.as_bytes()).chars().take(12).collect()
    }

    pub fn from_document(document: &Document) -> Result<Self, DocumentError> {
        let file: File = document.parse_advising(|problem| advise(problem, document))?;
        let settings = file.settings().map_err(|problem| document.locate(&problem))?;
        let mut warnings =
            settings.check().map_err(|problem| document.locate(&file.as_written(problem)))?;
        warnings.extend(file.unknown_groups());
        warnings.extend(file.yarn.trust_user_names.then(|| {
            let detail = "yarn.trust_user_names is on: ANYONE who can reach --yarn-listen may run, read and kill as any user";
            Warning::new("insecure", detail)
        }));
        Ok(Self {
            path: None,
            text: String::new(),
            is_accepted: false,
            declares_queues: !file.queues.is_empty(),
            settings,
            timeouts: file.timeouts,
            retention: file.retention,
            storage: file.storage,
            metrics: file.metrics,
            yarn: file.yarn,
            kerberos: file.kerberos,
            groups: file.groups,
            warnings,
        })
    }

    /// Its settings, with the partitions that were declared outside it. The file wins.
    pub fn settings_with(&self, mut declared: Declared) -> Settings {
        declared.extend(self.settings.partitions.clone());
        Settings { partitions: declared, ..self.settings.clone() }
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// The queues that it declares, not counting the parents that those imply.
    pub fn queue_count(&self) -> usize {
        self.settings.queues.len()
    }
}

/// An unknown table inside a queue may be a child whose path lacks its quotes.
fn advise(problem: Problem, document: &Document) -> Problem {
    let child = || {
        let field = problem.field.as_ref().filter(|_| problem.code == Code::UnknownField)?;
        let path = field.strip_prefix("queues.")?;
        let ((parent, name), file) = (path.rsplit_once('.')?, document.parse::<Value>().ok()?);
        file["queues"][parent][name].is_object().then(|| quoted(path))
    };
    match child() {
        Some(path) => Problem {
            detail: format!("{} (a child queue is written [queues.{path}])", problem.detail),
            ..problem
        },
        None => problem,
    }
}

impl File {
    fn settings(&self) -> Result<Settings, Problem> {
        let (defaults, mut queues) = (Settings::default(), BTreeMap::new());
        for (path, queue) in &self.queues {
            if queues.insert(path.plain().to_owned(), queue.clone()).is_some() {
                let table = queue_field(&format!("root.{}", path.plain()), "");
                let detail =
                    format!("queue {} is declared twice, with and without `root.`", path.plain());
                return Err(Problem::invalid(table.trim_end_matches('.'), detail));
            }
        }
        let given = &self.scheduler;
        Ok(Settings {
            locality_wait: given.locality_wait.unwrap_or(defaults.locality_wait),
            placement: given.placement.unwrap_or(defaults.placement),
            unlaunched_timeout: self.timeouts.unlaunched,
            reserve_after: given.reserve_after.unwrap_or(defaults.reserve_after),
            reserve_for: given.reserve_for.unwrap_or(defaults.reserve_for),
            preemption_grace: given.preemption_grace.unwrap_or(defaults.preemption_grace),
            max_running_apps: given.max_running_apps,
            max_running_apps_per_user: given.max_running_apps_per_user,
            usage_half_life: given.usage_half_life,
            network_levels: given.network_levels.clone(),
            max_state_per_user: given.max_state_per_user.unwrap_or(defaults.max_state_per_user),
            queues: if queues.is_empty() { defaults.queues } else { queues },
            partitions: self.partitions.clone(),
            queue_rules: self.queue_rules.clone(),
        })
    }

    /// Spells the queue in a problem's field as the file does, so that its line is found.
    fn as_written(&self, problem: Problem) -> Problem {
        let respell = |path: &QueuePath| {
            let setting = problem.field.as_ref()?.strip_prefix(&queue_field(path.plain(), ""))?;
            Some(queue_field(&path.0, setting))
        };
        let field = self.queues.keys().find_map(respell).or(problem.field.clone());
        Problem { field, ..problem }
    }

    /// Only a warning, since the file may be checked on a machine with other groups.
    fn unknown_groups(&self) -> Vec<Warning> {
        let lists =
            self.queues.values().flat_map(|queue| queue.submit.iter().chain([&queue.admins]));
        let principals = lists.chain(self.queue_rules.iter().map(|rule| &rule.users)).flatten();
        let named = BTreeSet::from_iter(principals.filter_map(|principal| match principal {
            Principal::Group(group) => Some(group),
            _ => None,
        }));
        let is_unknown =
            |group: &&GroupName| !self.groups.contains_key(*group) && !system_has(group);
        let warning = |group| {
            let detail = format!("@{group} is neither in [groups] nor a group of this machine");
            Warning::new("unknown_group", detail)
        };
        named.into_iter().filter(is_unknown).map(warning).collect()
    }
}

fn system_has(group: &GroupName) -> bool {
    Group::from_name(group.as_str()).is_ok_and(|found| found.is_some())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<Config, DocumentError> {
        Config::from_document(&Document::new("creel.toml".to_owned(), text))
    }

    const FILE: &str = "[scheduler]\nlocality_wait = \"500ms\"\n\n[timeouts]\nam = \"1m\"\n\n[queues.dev]\nmax = \"50%\"\n[queues.\"root.prod.etl\"]\nguaranteed = { cpu = 2, memory = \"1GiB\" }\n";

    #[test]
    fn what_is_not_set_keeps_its_default() {
        let config = parse(FILE).unwrap();
        assert_eq!(config.timeouts, Timeouts { am: Span::from_secs(60), ..Timeouts::default() });
        assert_eq!(config.settings.locality_wait, Span::from_millis(500));
        assert_eq!(Vec::from_iter(config.settings.queues.keys()), ["dev", "prod.etl"]);
        assert_eq!(parse("").unwrap(), Config::default());
    }

    #[test]
    fn a_file_reads_the_same_however_it_was_saved_or_spelt() {
        for text in [
            format!("\u{feff}{}", FILE.replace('\n', "\r\n")),
            FILE.replace("50%", " 50.0 %"),
            FILE.replace("\"1GiB\"", "1024"),
            FILE.replace("root.", ""),
            FILE.replace("[scheduler]", "[scheduler]\nmax_state_per_user = \"2GiB\""),
            FILE.replace("[scheduler]", "[scheduler]\nmax_state_per_user = 2048"),
            FILE.replace("[scheduler]", "[scheduler]\nplacement = \"auto\""),
        ] {
            assert_eq!(parse(&text).unwrap(), parse(FILE).unwrap());
        }
    }

    #[test]
    fn a_mistake_is_reported_with_its_line_and_its_cure() {
        for (text, line, cure) in [
            (
                "\n[scheduler]\nlocality_wiat = \"1s\"",
                "line 3, column 1: scheduler.locality_wiat",
                "did you mean `locality_wait`?",
            ),
            ("[scheduler]\nplacement = \"pak\"", "line 2, column 13: scheduler.placement", "pack"),
            (
                "[scheduler]\nmax_state_per_user = 0",
                "line 2, column 22: scheduler.max_state_per_user",
                "2GiB",
            ),
            ("[timeouts]\nnode = 30", "line 2, column 8: timeouts.node", "a string such as \"3s\""),
            ("[timeouts]\nnode = \"0s\"", "line 2, column 8: timeouts.node", "at least 100ms"),
            (
                "[queues.prod]\nwieght = 3",
                "line 2, column 1: queues.prod.wieght",
                "did you mean `weight`?",
            ),
            ("[queues.prod]\nweight = -1", "line 2", "from 0.001"),
            ("[queues.prod]\nguaranteed = 40", "line 2", "such as \"40%\""),
            ("[queues.prod]\nmax = \"120%\"", "line 2", "0% to 100%"),
            ("[queues.prod]\nstate = \"stoped\"", "line 2", "did you mean `stopped`?"),
            ("[queues.prod]\nsubmit = [\"alice,bob\"]", "line 2", "not a user name"),
            ("[queues.prod]\nmax_running_apps = 0", "line 2", "state = \"stopped\""),
            ("[queues.prod.etl]", "line 1", "[queues.\"prod.etl\"]"),
            ("[queues.\"a.b\".c]", "line 1", "[queues.\"a.b.c\"]"),
            ("[queues.\"a b\"]", "line 1", "not a queue's path"),
            ("[queues.a]\n[queues.\"root.a\"]", "line 2", "declared twice"),
            (
                "[queues.a]\nguaranteed = \"60%\"\n[queues.b]\nguaranteed = \"50%\"",
                "line 4, column 14: queues.b.guaranteed",
                "add up to 110%",
            ),
            (
                "[queues.a]\nguaranteed = \"60%\"\n[queues.\"root.a.b\"]\nmax = \"10%\"\nguaranteed = \"50%\"",
                "line 5",
                "30% of the cluster against 10%",
            ),
            (
                "[queues.a]\nmax = { cpu = 2 }\nguaranteed = { cpu = 3 }",
                "line 3",
                "cpu 3 against 2",
            ),
            (
                "[queues.a]\npartitions = []\n[queues.a.in_partition.gpu]\nweight = 2",
                "line 3",
                "may not use partition gpu",
            ),
            (
                "[queues.a]\n[[queue_rules]]\nusers = [\"*\"]\nqueue = \"b\"",
                "line 4",
                "there is no queue",
            ),
            ("[[queue_rules]]\nusers = [\"*\"]\nqueue = \"{usr}\"", "line 3", "{user}"),
            ("\n\n[timeouts", "line 3", "]"),
        ] {
            let message = parse(text).unwrap_err().to_string();
            assert!(message.contains(line) && message.contains(cure), "{message}");
        }
    }

    #[test]
    fn what_works_but_may_be_a_slip_gets_a_warning() {
        for (text, code) in [
            (
                "[queues.a]\nguaranteed = { cpu = 4 }\n[queues.\"a.b\"]\nguaranteed = { cpu = 5 }",
                "guarantee_scaled",
            ),
            ("[queues.\"a.b\"]\nguaranteed = \"50%\"", "no_effect"),
            ("[queues.a]\nmax = { vcores = 4 }", "unknown_resource"),
            ("[queues.a]\nsubmit = [\"@no-such-group\"]", "unknown_group"),
        ] {
            let codes: Vec<String> =
                parse(text).unwrap().warnings.into_iter().map(|warning| warning.code).collect();
            assert_eq!(codes, [code]);
        }
    }
}
