//! The labels that say where a node listens for YARN's RPC.

use std::net::{SocketAddr, ToSocketAddrs};

use creel_common::labels::Labels;
use creel_common::node::NodeDescription;
use creel_common::text::ParseError;
use creel_common::yarn::{HOST_LABEL, HTTP_PORT_LABEL, IP_LABEL, PORT_LABEL};

/// Masters both connect to the host and match it with the names in their asks.
pub fn of(
    node: &NodeDescription,
    listening: SocketAddr,
    is_advertised: bool,
) -> Result<Labels, ParseError> {
    let has_address =
        |mut all: std::vec::IntoIter<SocketAddr>| all.any(|it| it.ip() == listening.ip());
    let host = if is_advertised || listening.ip().is_unspecified() {
        node.address.to_string()
    } else if (node.name.as_str(), 0).to_socket_addrs().is_ok_and(has_address) {
        node.name.to_string()
    } else {
        listening.ip().to_string()
    };
    let ports = [(PORT_LABEL, listening.port()), (HTTP_PORT_LABEL, node.port)];
    // Hadoop looks up a host's rack by its address, and prefers one of version 4.
    let found =
        (host.as_str(), 0).to_socket_addrs().into_iter().flatten().min_by_key(SocketAddr::is_ipv6);
    let ip = found.map(|it| it.ip().to_string()).filter(|ip| *ip != host).map(|ip| (IP_LABEL, ip));
    let ports = ports.map(|(key, port)| (key, port.to_string()));
    Labels::new(ports.into_iter().chain([(HOST_LABEL, host)]).chain(ip))
}
