//! Finds where a container listens. Containers share their node's network, so a port's number says
//! nothing of whose it is.

use std::collections::{BTreeSet, HashSet};
use std::fs;
use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::unix::fs::MetadataExt;

use crate::supervisor::{ProcessIdentity, ProcessTree};

const LISTENING: &str = "0A";

/// One line of `/proc/net/tcp`, as its address, its account and its inode.
fn listener(line: &str) -> Option<(SocketAddr, u32, &str)> {
    let fields = Vec::from_iter(line.split_whitespace());
    let &[_, local, _, LISTENING, _, _, _, uid, _, inode, ..] = &fields[..] else { return None };
    let (host, port) = local.split_once(':')?;
    let word = |digits: &[u8]| {
        Some(u32::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()?.to_ne_bytes())
    };
    let bytes = host.as_bytes().chunks(8).map(word).collect::<Option<Vec<_>>>()?.concat();
    let host = match <[u8; 4]>::try_from(&bytes[..]).map(IpAddr::from) {
        Ok(host) if host.is_unspecified() => Ipv4Addr::LOCALHOST.into(),
        Ok(host) => host,
        Err(_) => match IpAddr::from(<[u8; 16]>::try_from(bytes).ok()?) {
            host if host.is_unspecified() => Ipv6Addr::LOCALHOST.into(),
            host => host.to_canonical(),
        },
    };
    Some((SocketAddr::new(host, u16::from_str_radix(port, 16).ok()?), uid.parse().ok()?, inode))
}

/// The addresses at which this machine reaches the TCP ports of a supervisor's container.
pub fn of(supervisor: ProcessIdentity) -> BTreeSet<SocketAddr> {
    let (mut sockets, mut accounts) = (HashSet::new(), HashSet::new());
    for process in ProcessTree::read().descendants_of(supervisor.pid) {
        let folder = format!("/proc/{}", process.identity.pid);
        let open = fs::read_dir(format!("{folder}/fd")).into_iter().flatten().flatten();
        for target in open.map(|it| fs::read_link(it.path())) {
            match target {
                Ok(target) => sockets.extend(target.to_str().map(str::to_owned)),
                // Root cannot tell without CAP_SYS_PTRACE, as under Docker, and then goes by the account.
                Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                    accounts.extend(
                        fs::metadata(&folder)
                            .map(|it| it.uid())
                            .into_iter()
                            .filter(|uid| *uid != 0),
                    );
                }
                Err(_) => {}
            }
        }
    }
    let tables = ["tcp", "tcp6"]
        .map(|name| fs::read_to_string(format!("/proc/net/{name}")).unwrap_or_default());
    let all = tables.iter().flat_map(|table| table.lines().filter_map(listener));
    all.filter(|(_, uid, inode)| {
        sockets.contains(&format!("socket:[{inode}]")) || accounts.contains(uid)
    })
    .map(|(address, ..)| address)
    .collect()
}
