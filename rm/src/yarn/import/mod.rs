//! Turns YARN's `capacity-scheduler.xml` or `fair-scheduler.xml` into Creel's configuration.
//!
//! Each reader makes a [`plan::Plan`], and warns of all that the plan lacks.

mod acl;
mod amounts;
mod capacity;
mod capacity_shares;
mod fair;
mod fair_rules;
mod plan;
mod properties;
#[cfg(test)]
mod tests;

use std::path::Path;

use anyhow::{Context, Result, bail};
use creel_common::document::Document;
use creel_common::lifecycle::Warning;
use roxmltree::ParsingOptions;

use crate::Config;

pub struct Imported {
    /// It has passed the check that `creel config check` makes.
    pub toml: String,
    pub warnings: Vec<Warning>,
}

pub fn import_yarn_queues(path: &Path) -> Result<Imported> {
    let document = Document::read(path)?;
    import(document.text()).with_context(|| format!("cannot import {}", document.name()))
}

fn import(text: &str) -> Result<Imported> {
    check_nesting(text)?;
    let options = ParsingOptions { allow_dtd: true, ..ParsingOptions::default() };
    // Only a declaration must come first, and trimming shifts the lines in errors.
    let text = Some(text.trim_start()).filter(|it| it.starts_with("<?xml")).unwrap_or(text);
    let xml = roxmltree::Document::parse_with_options(text, options).context("it is not XML")?;
    // What it leaves out could be an access list.
    if let Some(include) = xml.descendants().find(|node| node.has_tag_name("include")) {
        let line = xml.text_pos_at(include.range().start).row;
        bail!("line {line} includes another file; put that file's settings in its place first");
    }
    let plan = match xml.root_element().tag_name().name() {
        "configuration" => capacity::read(xml.root_element())?,
        "allocations" => fair::read(xml.root_element())?,
        other => bail!(
            "it has <{other}>, where a capacity-scheduler.xml has <configuration> and a fair-scheduler.xml <allocations>"
        ),
    };
    let (toml, mut warnings) = plan.finish()?;
    let config = Config::from_document(&Document::new("the result".to_owned(), &toml));
    warnings.extend(config.context("Creel cannot have these queues")?.warnings);
    Ok(Imported { toml, warnings })
}

/// The parser calls itself for each level, and would run out of stack.
fn check_nesting(text: &str) -> Result<()> {
    const DEEPEST: usize = 200;
    let code = text.split("<!--").enumerate().map(|(at, part)| {
        if at == 0 { part } else { part.split_once("-->").map_or("", |(_, after)| after) }
    });
    let mut depth = 0_usize;
    for tag in code.flat_map(|part| part.split('<').skip(1)) {
        let is_empty = tag.split_once('>').is_some_and(|(inside, _)| inside.ends_with('/'));
        match tag.chars().next() {
            Some('/') => depth = depth.saturating_sub(1),
            Some('?' | '!') => {}
            _ => depth += usize::from(!is_empty),
        }
        if depth > DEEPEST {
            bail!("its elements are nested more than {DEEPEST} deep");
        }
    }
    Ok(())
}
