//! A site's Hadoop settings: `core-site.xml` and the files beside it.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use creel_common::text::quoted;
use hadoop_native::config::Configuration;
use url::Url;

use crate::protection::Protection;

const FILES: [&str; 4] = ["core-site.xml", "hdfs-site.xml", "yarn-site.xml", "mapred-site.xml"];
const MAX_FILE_BYTES: u64 = 16 << 20;
const MAX_SUBSTITUTIONS: usize = 20;
const MAX_VALUE_BYTES: usize = 1 << 20;
const NAME_NODE_PORT: u16 = 8020;
/// Given no folder, the libraries would look for one in the environment.
pub(crate) const NO_FOLDER: &str = "/dev/null";

#[derive(Clone, Default)]
pub struct Site {
    folder: Option<PathBuf>,
    /// As they are written.
    written: HashMap<String, String>,
}

impl Site {
    pub const VARIABLE: &str = "HADOOP_CONF_DIR";

    pub fn folder_in_environment() -> Option<PathBuf> {
        std::env::var_os(Self::VARIABLE).filter(|it| !it.is_empty()).map(PathBuf::from)
    }

    /// With no folder, it has no settings.
    pub fn load(folder: Option<&Path>) -> Result<Self> {
        let Some(folder) = folder else { return Ok(Self::default()) };
        let read = || {
            folder.read_dir()?;
            FILES.iter().try_for_each(|name| check_file(&folder.join(name)).context(*name))?;
            let path = folder.to_str().context("its path must be UTF-8")?;
            let all = Configuration::new(Some(path.to_owned()), None)?;
            Ok::<_, anyhow::Error>(
                all.iter().map(|(k, v)| (k.trim().to_owned(), v.to_owned())).collect(),
            )
        };
        let written = read()
            .with_context(|| format!("cannot read Hadoop's settings in {}", folder.display()))?;
        Ok(Self { folder: Some(folder.to_owned()), written })
    }

    pub fn of<const N: usize>(settings: [(&str, &str); N]) -> Self {
        Self { folder: None, written: settings.map(|(k, v)| (k.to_owned(), v.to_owned())).into() }
    }

    pub fn written(&self) -> impl Iterator<Item = (&str, &str)> {
        self.written.iter().map(|(name, value)| (&**name, &**value))
    }

    /// With each `${other}` filled in, where that is set. `None` if it is empty.
    pub fn get(&self, name: &str) -> Option<String> {
        let mut value = self.written.get(name)?.trim().to_owned();
        for _ in 0..MAX_SUBSTITUTIONS {
            let filled = value.match_indices("${").find_map(|(at, _)| {
                let (other, after) = value[at + 2..].split_once('}')?;
                Some(format!("{}{}{after}", &value[..at], self.written.get(other)?.trim()))
            });
            let Some(filled) = filled.filter(|it| it.len() <= MAX_VALUE_BYTES) else { break };
            value = filled;
        }
        Some(value).filter(|it| !it.is_empty())
    }

    pub fn require(&self, name: &str) -> Result<String> {
        self.get(name).with_context(|| match &self.folder {
            Some(folder) => format!("Hadoop's settings in {} lack {name}", folder.display()),
            None => format!(
                "{name} is needed, from Hadoop's settings; name their folder in {}",
                Self::VARIABLE
            ),
        })
    }

    fn list(&self, name: &str) -> Vec<String> {
        let text = self.get(name).unwrap_or_default();
        text.split(',').map(str::trim).filter(|it| !it.is_empty()).map(str::to_owned).collect()
    }

    /// For the libraries, which neither trim values nor fill them in.
    pub(crate) fn filled(&self) -> HashMap<String, String> {
        self.written.keys().filter_map(|name| Some((name.clone(), self.get(name)?))).collect()
    }

    pub fn uses_kerberos(&self) -> bool {
        self.get("hadoop.security.authentication")
            .is_some_and(|it| it.eq_ignore_ascii_case("kerberos"))
    }

    /// In the order that clients prefer them. It is never empty.
    pub fn protections(&self) -> Result<Vec<Protection>> {
        let known = |name: &String| {
            let found = Protection::ALL.into_iter().find(|it| name.eq_ignore_ascii_case(it.name()));
            found.with_context(|| {
                format!(
                    "hadoop.rpc.protection takes authentication, integrity or privacy, not {}",
                    quoted(name)
                )
            })
        };
        let listed = self.list("hadoop.rpc.protection");
        if listed.is_empty() {
            Ok(vec![Protection::default()])
        } else {
            listed.iter().map(known).collect()
        }
    }

    /// The least that a server takes. One whose port others can reach `needs_privacy`.
    pub fn least_protection(&self, needs_privacy: bool) -> Result<Protection> {
        let least = self.protections()?.into_iter().min().unwrap_or_default();
        Ok(if needs_privacy { Protection::Privacy } else { least })
    }

    /// `url`, with the host and the port that Hadoop would give it.
    pub fn qualify(&self, url: &Url) -> Result<Url> {
        let mut url = url.clone();
        if url.host_str().is_none_or(str::is_empty) {
            let default = self.require("fs.defaultFS")?;
            let base = Url::parse(&default).ok().filter(|it| it.scheme() == url.scheme());
            let Some(mut base) = base else {
                bail!("the URL names no host, and fs.defaultFS is {}", quoted(&default));
            };
            base.set_path(url.path());
            url = base;
        }
        if url.scheme() == "hdfs" && url.port().is_none() && self.standbys(&url).is_empty() {
            let host = url.host_str().unwrap_or_default();
            match self.get(&format!("dfs.namenode.rpc-address.{host}")) {
                Some(address) => url = Url::parse(&format!("hdfs://{address}{}", url.path()))?,
                None => _ = url.set_port(Some(NAME_NODE_PORT)),
            }
        }
        Ok(url)
    }

    /// The addresses of its name service's NameNodes, if it names one that has several.
    pub(crate) fn standbys(&self, url: &Url) -> Vec<String> {
        let service = url.host_str().filter(|_| url.port().is_none()).unwrap_or_default();
        let address = |id: &String| self.get(&format!("dfs.namenode.rpc-address.{service}.{id}"));
        self.list(&format!("dfs.ha.namenodes.{service}")).iter().filter_map(address).collect()
    }

    /// Each HDFS that the settings name.
    pub fn file_systems(&self) -> Vec<Url> {
        let services = self.list("dfs.nameservices").into_iter().map(|it| format!("hdfs://{it}"));
        let address = self.get("dfs.namenode.rpc-address").map(|it| format!("hdfs://{it}"));
        let named = self.get("fs.defaultFS").into_iter().chain(services).chain(address);
        let urls = named.filter_map(|it| Url::parse(&it).ok());
        let urls = urls.filter(|it| ["hdfs", "viewfs"].contains(&it.scheme()) && it.has_host());
        urls.filter_map(|it| self.qualify(&it).ok()).collect()
    }
}

/// The library names no file in its errors, and would pass over one that is included.
fn check_file(path: &Path) -> Result<()> {
    let Ok(metadata) = path.metadata() else { return Ok(()) };
    ensure!(metadata.len() <= MAX_FILE_BYTES, "the limit is {} MiB", MAX_FILE_BYTES >> 20);
    let text = std::fs::read_to_string(path)?;
    let options = roxmltree::ParsingOptions { allow_dtd: true, ..Default::default() };
    let xml = match roxmltree::Document::parse_with_options(&text, options) {
        // The library reads those from the files beside it.
        Err(roxmltree::Error::UnknownEntityReference(..)) => return Ok(()),
        xml => xml?,
    };
    let includes = xml.descendants().any(|node| node.has_tag_name("include"));
    ensure!(!includes, "it includes another file; join them with `xmllint --xinclude`");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_gets_the_host_and_the_port_that_hadoop_would_give_it() {
        let site = Site::of([
            ("fs.defaultFS", " hdfs://${name}\n"),
            ("name", "pair"),
            ("dfs.nameservices", "pair, lone"),
            ("dfs.ha.namenodes.pair", "a, b"),
            ("dfs.namenode.rpc-address.pair.a", "a:1"),
            ("dfs.namenode.rpc-address.pair.b", "b:2"),
            ("dfs.namenode.rpc-address.lone", "c:3"),
        ]);
        let qualify = |site: &Site, url| site.qualify(&Url::parse(url).unwrap());
        for (given, whole) in [
            ("hdfs:///a%20b", "hdfs://pair/a%20b"),
            ("hdfs:/a", "hdfs://pair/a"),
            ("hdfs://lone/a", "hdfs://c:3/a"),
            ("hdfs://host/a", "hdfs://host:8020/a"),
        ] {
            assert_eq!(qualify(&site, given).unwrap().as_str(), whole);
        }
        assert_eq!(site.standbys(&site.file_systems()[0]), ["a:1", "b:2"]);
        let error = qualify(&Site::default(), "hdfs:///a").unwrap_err().to_string();
        assert!(error.contains("HADOOP_CONF_DIR"), "{error}");
    }

    #[test]
    fn a_file_reads_the_same_however_it_was_saved_or_else_is_named() {
        let folder = tempfile::tempdir().unwrap();
        let load = |text: &str| {
            std::fs::write(folder.path().join("hdfs-site.xml"), text).unwrap();
            Site::load(Some(folder.path())).map(|it| it.get("a")).map_err(|it| format!("{it:#}"))
        };
        let clean =
            "<configuration>\n<property><name>a</name><value>b</value></property></configuration>";
        let spaced = clean.replace(">a<", "> a\n<").replace(">b<", ">\n b <");
        for text in [clean, &format!("\u{feff}{}", clean.replace('\n', "\r\n")), &spaced] {
            assert_eq!(load(text), Ok(Some("b".to_owned())));
        }
        assert!(load(&clean[..30]).unwrap_err().contains("hdfs-site.xml"));
        let including = clean.replace('\n', "<include xmlns='http://www.w3.org/2001/XInclude'/>");
        assert!(load(&including).unwrap_err().contains("xmllint"));
    }
}
