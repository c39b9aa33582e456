//! Groups that have a task for each of some files, and whose tasks go to where those files are.

use creel_common::names::HostName;
use creel_common::problem::Problem;
use creel_common::resource_request::Ask;
use serde::{Deserialize, Serialize};

use super::Group;

/// One task's file.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Input {
    pub url: String,
    /// Those that hold it, best first.
    #[serde(default)]
    pub nodes: Vec<HostName>,
}

impl Group {
    pub fn has_inputs(&self) -> bool {
        self.each.is_some() || !self.inputs.is_empty()
    }

    pub(super) fn input_of(&self, task: u64) -> Option<&Input> {
        self.inputs.get(usize::try_from(task).ok()?)
    }

    pub(super) fn check_inputs(&self) -> Result<(), Problem> {
        if !self.has_inputs() {
            return Ok(());
        }
        let has_places =
            self.nodes.iter().flatten().count() + self.racks.iter().flatten().count() > 0;
        let detail = if self.count.is_some() || !self.params.is_empty() || self.param_rows.is_some()
        {
            "the files say how many tasks there are, so it takes no count or parameters"
        } else if self.gang.is_some() || self.is_service() || self.max_per_node.is_some() {
            "each task is placed by itself, so it takes no gang, max_per_node or restart = \"always\""
        } else if has_places {
            "the files say where the tasks go, so it takes no nodes or racks"
        } else if self.name.for_input(u32::MAX.into()).is_err() {
            "the group's name is too long to have a task's number after it"
        } else {
            return Ok(());
        };
        Err(Problem::invalid("each", detail))
    }

    /// The ask for `count` containers in all, for this one task.
    pub(super) fn ask_for_input(&self, task: u64, count: u64) -> Option<Ask> {
        let nodes = &self.input_of(task)?.nodes;
        let ask = Ask { id: self.name.for_input(task).ok()?, ..self.ask(count) };
        let relax_locality = Some(nodes.is_empty() || self.relax_locality != Some(false));
        Some(Ask { nodes: Some(nodes.clone()), relax_locality, ..ask })
    }
}
