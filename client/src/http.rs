//! HTTP clients as every part of Creel needs them set up.

use reqwest::ClientBuilder;

/// For any URL. It trusts the system's certificates, which take a few milliseconds to load.
pub fn with_system_roots() -> ClientBuilder {
    // The recommended provider needs a C++ toolchain. An error means that one is installed already.
    #[allow(deprecated)]
    let _ = rustls::crypto::ring::default_provider().install_default();
    reqwest::Client::builder()
}

/// For `http:` URLs inside the cluster. A proxy from the environment must not see its tokens.
pub fn plain() -> ClientBuilder {
    with_system_roots().tls_certs_only([]).no_proxy()
}
