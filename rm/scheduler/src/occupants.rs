//! Live containers, each joined to its application and its request.

use creel_common::resource_request::Terms;
use creel_common::resources::{Assignment, Resources};

use crate::apps::{App, Container};
use crate::nodes::Node;
use crate::{ContainerKey, Scheduler};

#[derive(Debug, Clone, Copy)]
pub struct Occupant<'a> {
    pub app: &'a App,
    pub container: &'a Container,
    pub terms: &'a Terms,
}

impl<'a> Occupant<'a> {
    pub fn key(&self) -> ContainerKey {
        self.container.grant.id.into()
    }

    pub fn size(&self) -> &'a Resources {
        &self.terms.resources
    }

    pub fn assignment(&self) -> Option<&'a Assignment> {
        self.container.grant.assignment.as_deref()
    }

    pub fn is_master(&self) -> bool {
        self.app.is_master_request(self.container.request)
    }

    pub fn is_stopping(&self) -> bool {
        self.container.stop.is_some()
    }
}

impl Scheduler {
    pub(crate) fn occupant<'a>(&'a self, app: &'a App, container: &'a Container) -> Occupant<'a> {
        Occupant {
            app,
            container,
            terms: &self.requests[app.record.id][container.request].request.terms,
        }
    }

    pub(crate) fn containers_on<'a>(
        &'a self,
        node: &'a Node,
    ) -> impl Iterator<Item = Occupant<'a>> {
        node.containers.iter().filter_map(|key| {
            let app = self.apps.get(&key.app)?;
            Some(self.occupant(app, app.containers.get(&key.number)?))
        })
    }
}
