//! `hadoop.security.auth_to_local`: the rules by which a Kerberos principal becomes a user's name.

use anyhow::{Context, Result, bail, ensure};
use creel_common::names::UserName;
use creel_common::text::quoted;
use regex::{Regex, RegexBuilder};

const MAX_RULES: usize = 1000;
const MAX_REGEX_BYTES: usize = 1 << 20;

pub struct NameRules {
    rules: Vec<Rule>,
    /// The realm that `DEFAULT` is for.
    realm: String,
}

enum Rule {
    Default,
    /// `RULE:[parts:format](condition)s/from/to/g/L`
    Custom {
        parts: usize,
        format: String,
        condition: Option<Regex>,
        /// With the most replacements to make, where 0 is all.
        change: Option<(Regex, String, usize)>,
        lowers: bool,
    },
}

fn regex(pattern: &str) -> Result<Regex> {
    let built = RegexBuilder::new(pattern).size_limit(MAX_REGEX_BYTES).build();
    built.ok().with_context(|| {
        format!("{} is not a regular expression that Creel reads", quoted(pattern))
    })
}

fn skip(rest: &mut &str, start: &str) -> bool {
    rest.strip_prefix(start).map(|after| *rest = after).is_some()
}

fn until<'a>(rest: &mut &'a str, end: char) -> Result<&'a str> {
    let (taken, after) = rest.split_once(end).with_context(|| format!("it lacks a `{end}`"))?;
    *rest = after;
    Ok(taken)
}

/// Replaces each `$NUMBER`. As in Java, a backslash makes the next character plain.
fn fill(template: &str, part: impl Fn(usize) -> Option<String>) -> Option<String> {
    let (mut filled, mut rest) = (String::new(), template.chars());
    while let Some(next) = rest.next() {
        match next {
            '$' => filled += &part(rest.next()?.to_digit(10)? as usize)?,
            '\\' => filled.push(rest.next()?),
            plain => filled.push(plain),
        }
    }
    Some(filled)
}

impl Rule {
    fn parse(rest: &mut &str) -> Result<Self> {
        if skip(rest, "DEFAULT") {
            return Ok(Self::Default);
        }
        ensure!(skip(rest, "RULE:["), "it begins with neither RULE:[ nor DEFAULT");
        let parts = until(rest, ':')?.parse().context("it must begin with a number of parts")?;
        let format = until(rest, ']')?.to_owned();
        let is_sound = fill(&format, |at| (at <= parts).then(String::new)).is_some();
        ensure!(is_sound, "its format may use $0, for the realm, up to ${parts}");
        let mut condition = None;
        if skip(rest, "(") {
            let pattern = until(rest, ')')?;
            condition = Some(regex(pattern).and_then(|_| regex(&format!("^(?:{pattern})$")))?);
        }
        let mut change = None;
        if skip(rest, "s/") {
            let (from, to) = (regex(until(rest, '/')?)?, until(rest, '/')?);
            let is_sound = fill(to, |at| (at < from.captures_len()).then(String::new)).is_some();
            ensure!(is_sound, "its replacement names a group that is not there");
            change = Some((from, to.to_owned(), usize::from(!skip(rest, "g"))));
        }
        skip(rest, "/");
        Ok(Self::Custom { parts, format, condition, change, lowers: skip(rest, "L") })
    }

    /// `given` is the realm, and then each part of the name.
    fn apply(&self, given: &[&str], own_realm: &str) -> Option<String> {
        let Self::Custom { parts, format, condition, change, lowers } = self else {
            return (given[0] == own_realm).then(|| given[1].to_owned());
        };
        (given.len() - 1 == *parts).then_some(())?;
        let mut name = fill(format, |at| Some((*given.get(at)?).to_owned()))?;
        condition.as_ref().is_none_or(|it| it.is_match(&name)).then_some(())?;
        if let Some((from, to, most)) = change {
            let replace = |found: &regex::Captures<'_>| {
                let group = |at| Some(found.get(at).map_or("", |it| it.as_str()).to_owned());
                fill(to, group).unwrap_or_default()
            };
            name = from.replacen(&name, *most, replace).into_owned();
        }
        Some(if *lowers { name.to_lowercase() } else { name })
    }
}

impl NameRules {
    pub fn parse(text: &str, realm: &str) -> Result<Self> {
        let (mut rules, mut rest) = (Vec::new(), text.trim_start());
        while !rest.is_empty() {
            ensure!(rules.len() < MAX_RULES, "the limit is {MAX_RULES} rules");
            let line = rest.lines().next().unwrap_or_default();
            rules.push(
                Rule::parse(&mut rest).with_context(|| format!("the rule {}", quoted(line)))?,
            );
            rest = rest.trim_start();
        }
        Ok(Self { rules, realm: realm.to_owned() })
    }

    /// A name with no realm is a user's already.
    pub fn user_of(&self, principal: &str) -> Result<UserName> {
        let shown = quoted(principal);
        let name = match principal.split_once('@') {
            None => principal.to_owned(),
            Some((name, realm)) => {
                let given = Vec::from_iter([realm].into_iter().chain(name.split('/')));
                // An escape could hide where its parts begin.
                let is_plain =
                    given.len() <= 3 && !realm.contains(['@', '/']) && !name.contains('\\');
                ensure!(is_plain, "{shown} is not a principal that Hadoop reads");
                let Some(name) = self.rules.iter().find_map(|it| it.apply(&given, &self.realm))
                else {
                    bail!("no rule of hadoop.security.auth_to_local gives {shown} a user's name");
                };
                name
            }
        };
        ensure!(
            !name.contains(['@', '/']),
            "the rules give {shown} the name {}, which has an @ or a /",
            quoted(&name)
        );
        name.parse().with_context(|| format!("the rules give {shown} no fit name"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const RULES: &str = r"
        RULE:[2:$1@$0](rm@HOME)s/.*/yarn/
        RULE:[1:$1@$0](.*@CORP\.ORG)s/@.*///L RULE:[2:$1;$2](.*;admin)s/(.*);.*/$1_adm/
        RULE:[1:$1](a-.*)s/-/_/g
        RULE:[1:$1@$0](.*@RAW)
        DEFAULT";

    #[test]
    fn the_first_rule_that_fits_gives_the_name() {
        let rules = NameRules::parse(&RULES.replace('\n', "\r\n"), "HOME").unwrap();
        for (principal, user) in [
            ("alice@HOME", Some("alice")),
            ("livy/host@HOME", Some("livy")),
            ("rm/host@HOME", Some("yarn")),
            ("Bob@CORP.ORG", Some("bob")),
            ("bob/admin@ANY", Some("bob_adm")),
            ("a-b-c@ANY", Some("a_b_c")),
            ("carol", Some("carol")),
            ("alice@ELSEWHERE", None),
            ("bob@CORP.ORG.EVIL", None),
            ("bob@RAW", None),
            ("a/b/c@HOME", None),
            (r"alice\@HOME@ELSEWHERE", None),
            ("@HOME", None),
        ] {
            assert_eq!(
                rules.user_of(principal).ok().as_ref().map(UserName::as_str),
                user,
                "{principal}"
            );
        }
    }

    #[test]
    fn a_rule_that_is_wrong_is_named_with_its_fault() {
        for (text, cause) in [
            ("DEFAULT\nRULE[1:$1]", "neither RULE"),
            ("RULE:[1:$2]", "up to $1"),
            ("RULE:[1:$1](*)", "not a regular expression"),
            ("RULE:[1:$1]s/a/$1/", "a group that is not there"),
            ("RULE:[1:$1](.*", "lacks a `)`"),
        ] {
            let error = format!("{:#}", NameRules::parse(text, "HOME").err().unwrap());
            assert!(error.contains("the rule \"RULE") && error.contains(cause), "{error}");
        }
    }
}
