//! YARN's interfaces, translated onto the resource manager's `service`. Nothing here decides
//! anything about scheduling.

mod app_matcher;
pub mod ask_table;
mod convert;
mod gateways;
mod hadoop_tokens;
mod import;
mod notes;
mod proxy;
mod realm;
mod rest;
mod rpc;
mod shares;
mod submission;

use std::sync::Arc;

use anyhow::Result;
use creel_hadoop::{Protection, Security, Site};
use creel_rm::FrontEnd;
use creel_rm::service::MasterHooks;

pub use import::{ImportOptions, Imported, import_yarn_queues};

/// What a resource manager needs to serve YARN's clients and masters. `own_host` takes the place
/// of `_HOST` in its Kerberos principal.
pub fn front_end(site: &Site, own_host: &str) -> Result<FrontEnd> {
    let realm = site.uses_kerberos().then(|| realm::SiteRealm::new(site, own_host)).transpose()?;
    let (realm, least) = (realm.map(Arc::new), site.least_protection(false)?);
    Ok(FrontEnd {
        realm: realm.clone().map(|it| it as _),
        routes: rest::router().merge(proxy::main_port_router()),
        rpc_port_routes: proxy::router(),
        rpc: Box::new(move |service| {
            let least = if service.ports.is_yarn_private { Protection::Privacy } else { least };
            let security = Security { least, kerberos: realm.as_ref().map(|it| it.server.clone()) };
            creel_hadoop::serve(rpc::Rpc { service, realm }, security)
        }),
        master_hooks: MasterHooks {
            before_launch: hadoop_tokens::give_to_master,
            on_tracking_url: |service, master, ends| {
                Box::pin(proxy::note_account(service, master, ends))
            },
        },
    })
}
