//! The patterns that choose which of a container's files are kept.

use globset::{Glob, GlobBuilder, GlobSet, GlobSetBuilder};

use crate::text::problem::Problem;
use crate::text::quoted;

const MAX_PATTERNS: usize = 64;
const MAX_PATTERN_BYTES: usize = 256;

/// Tells whether a path in the working directory is one that the patterns name.
pub struct OutputMatcher(GlobSet);

impl OutputMatcher {
    pub fn new(patterns: &[String]) -> Result<Self, Problem> {
        let mut all = GlobSetBuilder::new();
        globs(patterns)?.into_iter().for_each(|glob| _ = all.add(glob));
        all.build().map(Self).map_err(|error| Problem::invalid("outputs", error))
    }

    pub fn matches(&self, path: &str) -> bool {
        self.0.is_match(path)
    }
}

pub(super) fn globs(patterns: &[String]) -> Result<Vec<Glob>, Problem> {
    Problem::check_limit("outputs", patterns.len(), MAX_PATTERNS, "patterns")?;
    let glob = |(at, pattern): (usize, &String)| {
        let field = format!("outputs[{at}]");
        Problem::check_limit(&field, pattern.len(), MAX_PATTERN_BYTES, "bytes")?;
        let names = Vec::from_iter(pattern.split('/').filter(|name| !["", "."].contains(name)));
        if pattern.is_empty() || pattern.starts_with('/') || names.contains(&"..") {
            let detail = format!(
                "{} is not inside the working directory; give a relative pattern such as out/**",
                quoted(pattern)
            );
            return Err(Problem::invalid(field, detail));
        }
        if let Some(Ok(_) | Err(_)) = super::tokens::tokens(pattern).next() {
            let detail =
                "a pattern takes no placeholder; each task has a directory of its own, so use *";
            return Err(Problem::invalid(field, detail));
        }
        let plain = if names.is_empty() { "**".to_owned() } else { names.join("/") };
        let built = GlobBuilder::new(&plain).literal_separator(true).build();
        built.map_err(|error| {
            Problem::invalid(field, format!("{}: {}", quoted(pattern), error.kind()))
        })
    };
    patterns.iter().enumerate().map(glob).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_read_as_a_shell_reads_them() {
        for (pattern, path, is_match) in [
            ("out/**", "out/a/b.pt", true),
            ("./out/", "out", true),
            ("*.pt", "a.pt", true),
            ("*.pt", "out/a.pt", false),
            ("**/*.{pt,json}", "out/a.json", true),
            (".", "a/b", true),
        ] {
            let matcher = OutputMatcher::new(&[pattern.to_owned()]).unwrap();
            assert_eq!(matcher.matches(path), is_match, "{pattern} {path}");
        }
        for bad in ["/tmp/out", "../out", "", "[a", "out-@task.index@"] {
            assert_eq!(globs(&[bad.to_owned()]).unwrap_err().field.unwrap(), "outputs[0]");
        }
    }
}
