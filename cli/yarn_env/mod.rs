//! `creel yarn-env`

mod settings;

use std::fs::{self, DirBuilder};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use creel_common::names::UserName;
use creel_common::server::write_private_bytes;
use creel_common::wire::{UserQuery, YarnAccess};
use creel_common::yarn::{TOKENS_VARIABLE, racks};
use creel_hadoop::Site;
use creel_hadoop::credentials::{USER_KIND, service_of};
use creel_hadoop::messages::{Credentials, Token};

use crate::connection::Connection;
use crate::output;
pub use settings::all_nodes;
use settings::{MARK, Settings};

const OWN_FILE: &str = "yarn-site.xml";
/// Spark sends each file in the folder itself to every container, and none from below it.
const PRIVATE: &str = "private";
/// It has the path of the site's folder, for when HADOOP_CONF_DIR has come to name this one.
const SOURCE_FILE: &str = "private/site";

/// Set up a shell for Spark and other YARN clients
///
/// It writes Hadoop's settings and a token file, and prints the variables that name them, for
/// `eval "$(creel yarn-env DIR)"`. Your site's own settings are copied from HADOOP_CONF_DIR. The token
/// works only for YARN's client protocol, as you, and only as long as your own does. With Kerberos,
/// clients use your ticket instead. Nodes must be able to reach the host in --url.
#[derive(clap::Args)]
pub struct Args {
    /// A folder for them, which is made if need be
    dir: PathBuf,
    /// Make a token that is only for this user's applications; it takes a gateway's token, or an admin's
    #[arg(long, value_name = "USER")]
    on_behalf_of: Option<UserName>,
    #[command(flatten)]
    connection: Connection,
}

pub async fn run(Args { dir, on_behalf_of, connection }: Args) -> Result<()> {
    let (client, dir) = (connection.client()?, std::path::absolute(dir)?);
    let (own_file, is_for_another) = (dir.join(OWN_FILE), on_behalf_of.is_some());
    let access = client.yarn_access(&UserQuery { user: on_behalf_of }).await?;
    ensure!(
        !own_file.exists() || is_written_by_creel(&dir),
        "{} was not written by this command; move it, or choose another folder",
        own_file.display()
    );
    let source = site_folder();
    let site = Site::load(source.as_deref())?;
    let settings = Settings::gather(&client, &access, &site, &dir).await?;
    let write = || {
        fs::create_dir_all(&dir)?;
        DirBuilder::new().recursive(true).mode(0o700).create(dir.join(PRIVATE))?;
        source.iter().try_for_each(|source| copy_site(source, &dir))?;
        fs::write(dir.join(racks::FILE), &settings.racks)?;
        anyhow::Ok(fs::write(&own_file, settings.as_xml())?)
    };
    write().with_context(|| format!("cannot write in {}", dir.display()))?;

    // A client that has a token uses that, whoever's ticket it has.
    let uses_ticket = access.principal.is_some() && site.uses_kerberos() && !is_for_another;
    let (YarnAccess { identifier, password, .. }, mut credentials) =
        (&access, Credentials::default());
    if !uses_ticket {
        let service = service_of(&settings.addresses).await;
        credentials = credentials.with(Token::new(USER_KIND, identifier, password, &service));
    }
    let tokens = dir.join(PRIVATE).join("tokens");
    write_private_bytes(&tokens, &credentials.to_bytes())?;

    let variables = [(Site::VARIABLE, &dir), ("YARN_CONF_DIR", &dir), (TOKENS_VARIABLE.0, &tokens)];
    if connection.json {
        return output::json(&std::collections::BTreeMap::from(variables));
    }
    variables.iter().try_for_each(|(name, path)| {
        output::line(format_args!("export {name}={}", in_quotes(path)?))
    })
}

fn is_written_by_creel(folder: &Path) -> bool {
    fs::read_to_string(folder.join(OWN_FILE)).is_ok_and(|text| text.contains(MARK))
}

fn site_folder() -> Option<PathBuf> {
    let folder =
        std::path::absolute(Site::folder_in_environment()?).ok().filter(|it| it.exists())?;
    match fs::read(folder.join(SOURCE_FILE)) {
        Ok(source) => Some(std::ffi::OsString::from_vec(source).into()),
        // A site may have taken Creel's file for its own.
        Err(_) if folder.join("core-site.xml").exists() => Some(folder),
        Err(_) => Some(folder).filter(|it| !is_written_by_creel(it)),
    }
}

/// Servers' passwords are left out, since Spark sends the whole folder along with each job.
fn copy_site(source: &Path, dir: &Path) -> Result<()> {
    let has_copies = dir.join(SOURCE_FILE).exists();
    if source.canonicalize()? == dir.canonicalize()? {
        return Ok(());
    }
    for entry in fs::read_dir(source)? {
        let (name, path) = entry.map(|it| (it.file_name(), it.path()))?;
        let is_wanted = name != OWN_FILE
            && name != "ssl-server.xml"
            && path.extension().is_some_and(|it| it == "xml" || it == "properties");
        let Some(content) = is_wanted.then(|| fs::read(&path).ok()).flatten() else { continue };
        let copy = dir.join(&name);
        ensure!(
            has_copies || !copy.exists() || fs::read(&copy)? == content,
            "{} is not the site's; move it, or choose another folder",
            copy.display()
        );
        let _ = fs::remove_file(&copy);
        fs::copy(path, copy)?;
    }
    Ok(fs::write(dir.join(SOURCE_FILE), source.as_os_str().as_encoded_bytes())?)
}

fn in_quotes(path: &Path) -> Result<String> {
    let path = path.to_str().context("the folder's path must be UTF-8")?;
    Ok(format!("'{}'", path.replace('\'', r"'\''")))
}
