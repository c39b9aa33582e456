//! Asks a NameNode which machines have a file's blocks.

use std::collections::BTreeMap;

use anyhow::{Result, anyhow, ensure};
use hadoop_native::config::Configuration;
use hadoop_native::rpc::{RpcConnection, RpcConnectionSettings};
use hadoop_native::security::KerberosServerPrincipal;
use prost::Message;
use tokio::runtime::Handle;
use url::Url;

use super::{Refusal, cause_of};
use crate::credentials::HDFS_KIND;
use crate::messages::hdfs::{DataNode, LocationsRequest, LocationsResponse};
use crate::site::{NO_FOLDER, Site};

/// A DataNode that has some of a file.
#[derive(Debug, PartialEq, Eq)]
pub struct Place {
    pub host: String,
    pub ip: String,
    pub bytes: u64,
}

/// A connection to the NameNode that leads.
pub struct Locator(RpcConnection<()>);

impl Locator {
    /// `any_file` is one that is there, by which a standby is told from the leader.
    pub async fn connect(site: &Site, url: &Url, any_file: &str) -> Result<Self> {
        let url = site.qualify(url)?;
        ensure!(url.scheme() == "hdfs", "only an hdfs: URL tells where its blocks are");
        let settings = Configuration::new(Some(NO_FOLDER.to_owned()), Some(site.filled()))?;
        let (mut addresses, mut service) =
            (site.standbys(&url), format!("ha-hdfs:{}", url.authority()));
        if addresses.is_empty() {
            (addresses, service) =
                (vec![url.authority().to_owned()], settings.token_service(url.authority()));
        }
        let principal = site.get("dfs.namenode.kerberos.principal");
        let any = KerberosServerPrincipal::Pattern("*".to_owned());
        let principal = principal.map_or(any, KerberosServerPrincipal::Configured);
        let mut failure = anyhow!("it has no NameNode");
        for address in &addresses {
            let options = RpcConnectionSettings {
                protocol: "org.apache.hadoop.hdfs.protocol.ClientProtocol",
                token_kind: HDFS_KIND,
                token_service: &service,
                token_service_aliases: std::slice::from_ref(address),
                server_principal: Some(principal.clone()),
                effective_user: None,
                auth: None,
                token: None,
            };
            let attempt = async {
                let connection =
                    RpcConnection::connect(address, options, None, &settings, &Handle::current())
                        .await;
                let locator = Self(connection.map_err(cause_of)?);
                locator.places(any_file).await.map(|_| locator)
            };
            match attempt.await {
                Err(error) if !error.is::<Refusal>() => failure = error,
                settled => return settled,
            }
        }
        Err(failure)
    }

    /// Those with most of the file come first.
    pub async fn places(&self, path: &str) -> Result<Vec<Place>> {
        let request =
            LocationsRequest { path: path.to_owned(), offset: 0, length: i64::MAX as u64 };
        let reply =
            self.0.call("getBlockLocations", &request.encode_length_delimited_to_vec()).await;
        let reply = reply.map_err(|error| cause_of(error.into_error()))?;
        let mut held = BTreeMap::<_, u64>::new();
        for located in LocationsResponse::decode_length_delimited(reply)?.file.blocks {
            for DataNode { ip, host } in located.replicas.into_iter().map(|it| it.node) {
                let bytes = held.entry((host, ip)).or_default();
                *bytes = bytes.saturating_add(located.block.bytes);
            }
        }
        let mut places =
            Vec::from_iter(held.into_iter().map(|((host, ip), bytes)| Place { host, ip, bytes }));
        places.sort_by_key(|it| std::cmp::Reverse(it.bytes));
        Ok(places)
    }
}
