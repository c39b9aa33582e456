//! HDFS, through `hdfs-native`. That takes tokens only from the file in this process's environment.

mod locations;

use anyhow::{Context, Result, anyhow, bail};
use hadoop_native::HadoopError;
use hdfs_native::{Client, ClientBuilder, HdfsError};
use percent_encoding::percent_decode_str;
use url::Url;

pub use hdfs_native::client::FileStatus;
pub use locations::{Locator, Place};

use crate::messages::{Credential, Token};
use crate::site::{NO_FOLDER, Site};

/// With Hadoop's 15, it would be minutes before anyone heard that no NameNode answers.
const TRIES: (&str, &str) = ("dfs.client.failover.max.attempts", "6");

/// One file system.
pub struct Hdfs(Client);

/// A server has said no, so it is of no use to ask again.
#[derive(Debug)]
pub struct Refusal(String);

impl std::fmt::Display for Refusal {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}

impl std::error::Error for Refusal {}

/// Any other exception, such as that of a NameNode in safe mode, may pass.
const REFUSALS: [&str; 3] = ["InvalidToken", "AccessControlException", "FileNotFoundException"];

/// Without Java's stack, or a token's identifier.
fn refusal(class: &str, message: &str) -> anyhow::Error {
    let line = message.lines().next().unwrap_or_default();
    let line = match line.split_once("(token for").zip(line.rsplit_once(')')) {
        Some(((before, _), (_, after))) => format!("{}{after}", before.trim_end()),
        None => line.to_owned(),
    };
    Refusal(format!("{line} ({})", class.rsplit(['.', '$']).next().unwrap_or(class))).into()
}

pub(crate) fn cause_of(error: impl Into<HdfsError>) -> anyhow::Error {
    match error.into() {
        HdfsError::RPCError(class, message) | HdfsError::FatalRPCError(class, message)
            if REFUSALS.iter().any(|it| class.ends_with(it)) =>
        {
            refusal(&class, &message)
        }
        HdfsError::RPCError(class, message) | HdfsError::FatalRPCError(class, message) => {
            anyhow!("{}", refusal(&class, &message))
        }
        HdfsError::PermissionDenied(message) => refusal("AccessControlException", &message),
        HdfsError::FileNotFound(_) => Refusal("there is no such file".to_owned()).into(),
        HdfsError::GSSAPIError(_, _, words)
        | HdfsError::HadoopError(HadoopError::GSSAPIError(_, _, words)) => {
            anyhow!("no Kerberos ticket or delegation token works: {words}")
        }
        other => anyhow!("{}", other.to_string().lines().next().unwrap_or_default()),
    }
}

pub fn path_of(url: &Url) -> Result<String> {
    let path = percent_decode_str(url.path()).decode_utf8().context("its path is not UTF-8")?;
    Ok(if path.is_empty() { "/".to_owned() } else { path.into_owned() })
}

fn in_library(Token { identifier, password, kind, service }: &Token) -> hdfs_native::Token {
    hdfs_native::Token::new(identifier.clone(), password.clone(), kind, service)
}

impl Hdfs {
    /// As the owner of this process's tokens or ticket. It calls no server yet.
    pub fn new(site: &Site, url: &Url) -> Result<Self> {
        Self::build(site, url, ClientBuilder::new())
    }

    pub fn as_service(site: &Site, url: &Url, principal: &str, keytab: &str) -> Result<Self> {
        let builder = ClientBuilder::new().with_kerberos_principal(principal);
        Self::build(site, url, builder.with_kerberos_keytab(keytab))
    }

    fn build(site: &Site, url: &Url, builder: ClientBuilder) -> Result<Self> {
        let mut settings = site.filled();
        settings.entry(TRIES.0.to_owned()).or_insert_with(|| TRIES.1.to_owned());
        let builder = builder.with_url(site.qualify(url)?).with_config_dir(NO_FOLDER);
        builder.with_config(settings).build().map(Self).map_err(cause_of)
    }

    pub async fn status(&self, path: &str) -> Result<FileStatus> {
        self.0.get_file_info(path).await.map_err(cause_of)
    }

    /// With all that is below those, if `is_deep`.
    pub async fn list(&self, folder: &str, is_deep: bool) -> Result<Vec<FileStatus>> {
        self.0.list_status(folder, is_deep).await.map_err(cause_of)
    }

    pub async fn matching(&self, pattern: &str) -> Result<Vec<FileStatus>> {
        self.0.glob_status(pattern).await.map_err(cause_of)
    }

    /// Gives `write` the file's bytes in order. It fails unless there are `length` of them.
    pub async fn read(
        &self,
        FileStatus { path, length, .. }: &FileStatus,
        mut write: impl FnMut(&[u8]) -> std::io::Result<()>,
    ) -> Result<()> {
        let file = self.0.read(path).await.map_err(cause_of)?;
        anyhow::ensure!(file.file_length() == *length, "it was changed while it was read");
        let mut pieces = std::pin::pin!(file.read_range_stream(0, *length));
        while let Some(piece) = futures_util::StreamExt::next(&mut pieces).await {
            write(&piece.map_err(cause_of)?)?;
        }
        Ok(())
    }

    /// None, where the file system has no Kerberos.
    pub async fn new_tokens(&self, renewer: &str) -> Result<Vec<Credential>> {
        let credential = |it: hdfs_native::Token| {
            let (identifier, password) = (it.identifier().to_vec(), it.password().to_vec());
            let (kind, service) = (it.kind().to_owned(), it.service().to_owned());
            let token = Token { identifier, password, kind, service: service.clone() };
            Credential { alias: service, token: Some(token), secret: None }
        };
        let tokens = self.0.get_delegation_tokens(renewer).await.map_err(cause_of)?;
        Ok(tokens.into_iter().map(credential).collect())
    }

    /// Returns when it now expires, in milliseconds. `None` if it is another file system's.
    pub async fn renew(&self, token: &Token) -> Result<Option<u64>> {
        unless_foreign(self.0.renew_delegation_token(&in_library(token)).await)
    }

    /// `None` if it is another file system's.
    pub async fn cancel(&self, token: &Token) -> Result<Option<()>> {
        unless_foreign(self.0.cancel_delegation_token(&in_library(token)).await)
    }
}

fn unless_foreign<T>(outcome: Result<T, HdfsError>) -> Result<Option<T>> {
    match outcome {
        Ok(done) => Ok(Some(done)),
        Err(HdfsError::InvalidArgument(_)) => Ok(None),
        Err(error) => bail!(cause_of(error)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_cannot_pass_is_a_refusal() {
        let thrown = |class: &str| cause_of(HdfsError::RPCError(class.to_owned(), "no".to_owned()));
        assert!(thrown("a.SecretManager$InvalidToken").is::<Refusal>());
        let passing = thrown("a.SafeModeException");
        assert!(!passing.is::<Refusal>());
        assert_eq!(passing.to_string(), "no (SafeModeException)");
    }
}
