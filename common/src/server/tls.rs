//! A daemon's certificate.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::TlsAcceptor;

use crate::document::Document;

#[derive(Clone)]
pub struct Tls(pub(super) TlsAcceptor);

impl Tls {
    /// Both are PEM, and may be one file. The daemon's own certificate comes first in its chain.
    pub fn load(chain_file: &Path, key_file: &Path) -> Result<Self> {
        let (chain, key) = (Document::read(chain_file)?, Document::read(key_file)?);
        let certificates: Vec<_> = CertificateDer::pem_slice_iter(chain.text().as_bytes())
            .collect::<Result<_, _>>()
            .map_err(|_| anyhow!("a certificate in {} is damaged", chain.name()))?;
        ensure!(!certificates.is_empty(), "{} has no BEGIN CERTIFICATE line", chain.name());
        // The parser's own error may quote the key.
        let secret = PrivateKeyDer::from_pem_slice(key.text().as_bytes()).map_err(|_| {
            anyhow!("{} has no whole PEM private key without a password", key.name())
        })?;
        // The recommended provider needs a C++ toolchain.
        #[allow(deprecated)]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let config = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(certificates, secret)
            .with_context(|| {
                format!(
                    "{} cannot serve as the key of the first certificate in {}",
                    key.name(),
                    chain.name()
                )
            })?;
        Ok(Self(Arc::new(config).into()))
    }
}
