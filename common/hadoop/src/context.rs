//! Reads a launch context from its message.

use creel_common::problem::Problem;
use creel_common::text::quoted;
use creel_common::time::Timestamp;
use creel_common::yarn::{LaunchContext, LocalResource, LocalResourceType};
use url::Url;

use crate::credentials::{MASTER_KIND, USER_KIND};
use crate::messages::{ContainerLaunchContext, Credentials, ResourceEntry, Token, YarnUrl};

const FILE: i32 = 2;
const PATTERN: i32 = 3;

impl ContainerLaunchContext {
    /// Clients pass on every token that they hold. With a user's or a master's, any container could act as them.
    pub fn read(self) -> Result<LaunchContext, Problem> {
        let resource = |ResourceEntry { name, resource }| {
            let url = url_of(&resource.url).ok_or_else(|| {
                Problem::invalid("resources", format!("the URL of {} is not valid", quoted(&name)))
            })?;
            let kind = match resource.kind {
                FILE => LocalResourceType::File,
                PATTERN => LocalResourceType::Pattern(resource.pattern),
                _ => LocalResourceType::Archive,
            };
            let modified = u64::try_from(resource.timestamp).ok().filter(|time| *time > 0);
            Ok((name, LocalResource { url, kind, modified: modified.map(Timestamp) }))
        };
        let resources = self.resources.into_iter().map(resource).collect::<Result<_, Problem>>()?;
        let is_private =
            |it: &Token| [USER_KIND, MASTER_KIND].contains(&&*it.kind) && !it.is_delegated();
        let credentials = Credentials::read(&self.tokens)?.without(is_private);
        Ok(LaunchContext {
            commands: self.commands,
            environment: self.environment.into_iter().map(|it| (it.key, it.value)).collect(),
            resources,
            credentials: Some(credentials.to_bytes()),
        })
    }
}

/// Its path is not escaped.
fn url_of(YarnUrl { scheme, host, port, file }: &YarnUrl) -> Option<String> {
    let port = if *port > 0 { format!(":{port}") } else { String::new() };
    let scheme = if scheme.is_empty() { "file" } else { scheme };
    let mut url = Url::parse(&format!("{scheme}://{host}{port}/")).ok()?;
    let segments = file.split('/').filter(|it| !it.is_empty());
    url.path_segments_mut().ok()?.pop_if_empty().extend(segments);
    Some(url.into())
}
