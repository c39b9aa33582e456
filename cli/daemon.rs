//! What the commands that run a daemon share.

use std::io::Write;
use std::net::SocketAddr;

use tracing::Level;

#[derive(clap::Args)]
pub struct Logging {
    /// The least severe messages to log, on standard error: error, warn, info or debug
    #[arg(long, value_name = "LEVEL", default_value = "info")]
    pub log_level: Level,
}

impl Logging {
    pub fn start(&self) {
        // A log that cannot be written must not take the daemon down.
        let logger =
            tracing_subscriber::fmt().with_writer(std::io::stderr).log_internal_errors(false);
        logger.with_max_level(self.log_level).with_target(false).init();
    }
}

/// Tells whoever started the daemon that it is ready, and on which port.
pub fn announce(address: SocketAddr) {
    let _ = writeln!(std::io::stdout(), "listening on http://{address}");
}

/// Checks the form of `--listen`, so that a slip is a usage error.
pub fn host_and_port(text: &str) -> Result<String, String> {
    match text.rsplit_once(':') {
        Some((host, port)) if !host.is_empty() && port.parse::<u16>().is_ok() => {
            Ok(text.to_owned())
        }
        _ => {
            Err("give HOST:PORT, such as 127.0.0.1:8088, or 0.0.0.0:8088 for every address"
                .to_owned())
        }
    }
}
