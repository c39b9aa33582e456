//! A node's configuration file.

use std::path::{Path, PathBuf};

use anyhow::Result;
use creel_common::document::Document;
use creel_common::labels::LabelChanges;
use creel_common::names::Rack;
use creel_common::problem::Problem;
use creel_common::resources::Offer;
use creel_common::time::Span;
use serde::Deserialize;
use serde_json::Value;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub rack: Option<Rack>,
    pub labels: LabelChanges,
    pub label_script: Option<PathBuf>,
    pub label_interval: Option<Span>,
    resources: Option<Value>,
    resources_info: Option<Value>,
}

pub struct NodeFile {
    document: Document,
    pub settings: Settings,
}

impl NodeFile {
    /// With no path, it is an empty one.
    pub fn read(path: Option<&Path>) -> Result<Self> {
        let document = path.map_or(Ok(Document::new(String::new(), "")), Document::read)?;
        let mut settings: Settings = document.parse()?;
        if let (Some(script), Some(folder)) =
            (&mut settings.label_script, path.and_then(Path::parent))
        {
            *script = folder.join(&script);
        }
        Ok(Self { document, settings })
    }

    pub fn override_resources(&self, offer: &mut Offer) -> Result<()> {
        self.located(self.settings.resources.iter().try_for_each(|it| offer.override_from(it)))
    }

    pub fn describe_resources(&self, offer: &mut Offer) -> Result<()> {
        self.located(self.settings.resources_info.iter().try_for_each(|it| offer.describe_from(it)))
    }

    fn located(&self, result: Result<(), Problem>) -> Result<()> {
        Ok(result.map_err(|problem| self.document.locate(&problem))?)
    }
}
