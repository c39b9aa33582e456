//! `creel yarn-env`

use std::collections::BTreeSet;
use std::fmt::Write;
use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use creel_client::Client;
use creel_common::resources::Resource;
use creel_common::server::write_private_bytes;
use creel_common::wire::YarnAccess;
use creel_common::yarn::is_listed_beside;
use creel_common::yarn::resource_name;
use creel_hadoop::credentials::USER_KIND;
use creel_hadoop::messages::{Credentials, Token};

use crate::connection::Connection;
use crate::output;

const MARK: &str = "<!-- Written by `creel yarn-env`, which replaces it. -->";

/// Set up a shell for Spark and other YARN clients
///
/// It writes yarn-site.xml and a token file, and prints the variables that name them, for
/// `eval "$(creel yarn-env DIR)"`. That token works only for YARN's client protocol, as you, and
/// only as long as your own does. Nodes must be able to reach the host in --url.
#[derive(clap::Args)]
pub struct Args {
    /// A folder for them, which is made if need be
    dir: PathBuf,
    #[command(flatten)]
    connection: Connection,
}

pub async fn run(Args { dir, connection }: Args) -> Result<()> {
    let (client, dir) = (connection.client()?, std::path::absolute(dir)?);
    let (access, site) = (client.yarn_access().await?, dir.join("yarn-site.xml"));
    ensure!(
        !site.exists() || fs::read_to_string(&site).is_ok_and(|text| text.contains(MARK)),
        "{} was not written by this command; move it, or choose another folder",
        site.display()
    );
    // Spark sends each file in the folder itself to every container.
    let (private, settings) = (dir.join("private"), settings(&client, &access).await?);
    let write = || {
        fs::create_dir_all(&dir)?;
        DirBuilder::new().recursive(true).mode(0o700).create(&private)?;
        fs::write(&site, settings)
    };
    write().with_context(|| format!("cannot write in {}", dir.display()))?;
    let tokens = private.join("tokens");
    write_private_bytes(&tokens, &credentials(&client.host(), &access).await.to_bytes())?;

    let variables = [
        ("HADOOP_CONF_DIR", &dir),
        ("YARN_CONF_DIR", &dir),
        ("HADOOP_TOKEN_FILE_LOCATION", &tokens),
    ];
    if connection.json {
        return output::json(&std::collections::BTreeMap::from(variables));
    }
    variables.iter().try_for_each(|(name, path)| {
        output::line(format_args!("export {name}={}", in_quotes(path)?))
    })
}

fn in_quotes(path: &Path) -> Result<String> {
    let path = path.to_str().context("the folder's path must be UTF-8")?;
    Ok(format!("'{}'", path.replace('\'', r"'\''")))
}

/// One that is not would stop every client at its start.
fn is_fit_for_hadoop(name: &str) -> bool {
    let (domain, own) = name.split_once('/').unwrap_or(("any", name));
    let is_label = |it: &str| !it.is_empty() && !it.contains('_') && it.trim_matches('-') == it;
    domain.split('.').all(is_label) && own.starts_with(char::is_alphabetic) && !own.contains('/')
}

async fn settings(client: &Client, access: &YarnAccess) -> Result<String> {
    let (rpc, origin) = (format!("{}:{}", client.host(), access.port), client.origin());
    let offered = client.cluster().await?.capacity;
    let kinds = offered.iter().map(|(it, _)| it).chain([Resource::Gpu]);
    let kinds = kinds.filter(is_listed_beside);
    let (kinds, unfit): (BTreeSet<_>, _) = kinds.partition(|it| is_fit_for_hadoop(it.name()));
    for name in unfit {
        output::note(format_args!(
            "creel: YARN clients cannot ask for {name}, since Hadoop allows no such name"
        ));
    }
    let mut text = format!("<?xml version=\"1.0\"?>\n{MARK}\n<configuration>\n");
    // Host names and resources' names have nothing that XML would escape.
    for (name, value) in [
        ("yarn.resourcemanager.address", &*rpc),
        ("yarn.resourcemanager.scheduler.address", &rpc),
        ("yarn.web-proxy.address", &rpc),
        ("yarn.resourcemanager.webapp.address", origin.rsplit('/').next().unwrap_or_default()),
        // It restarts in about a second, and clients would wait thirty.
        ("yarn.resourcemanager.connect.retry-interval.ms", "1000"),
        ("yarn.client.nodemanager-connect.retry-interval-ms", "1000"),
        ("yarn.resource-types", &Vec::from_iter(kinds.iter().map(resource_name)).join(",")),
    ] {
        writeln!(text, "  <property><name>{name}</name><value>{value}</value></property>")?;
    }
    Ok(text + "</configuration>\n")
}

/// A client picks a token whose service has the address that it calls, by name or by number.
async fn credentials(host: &str, access: &YarnAccess) -> Credentials {
    let YarnAccess { port, identifier, password } = access;
    let named = format!("{host}:{port}");
    let numbered =
        tokio::net::lookup_host(&named).await.into_iter().flatten().map(|it| match it.ip() {
            std::net::IpAddr::V4(ip) => format!("{ip}:{port}"),
            // Java leaves out no zeros.
            std::net::IpAddr::V6(ip) => {
                format!("{}:{port}", ip.segments().map(|it| format!("{it:x}")).join(":"))
            }
        });
    let service = Vec::from_iter(BTreeSet::from_iter(numbered.chain([named.clone()]))).join(",");
    Credentials::default().with(Token::new(USER_KIND, identifier, password, &service))
}
