//! What Creel knows of Hadoop: the server's side of its RPC, YARN's messages in Creel's terms,
//! Kerberos, a site's settings, HDFS, and MapReduce's shuffle.
//!
//! [`session`] reads frames and has no I/O. [`serve`] runs one over a socket.

mod context;
mod convert;
pub mod credentials;
mod decode;
pub mod digest;
mod exception;
pub mod hdfs;
pub mod kerberos;
pub mod messages;
mod name_rules;
mod protection;
mod server;
pub mod session;
pub mod shuffle;
mod site;
mod writable;

pub use convert::status_of;
pub use exception::{Class, Exception};
pub use name_rules::NameRules;
pub use prost::Message;
pub use protection::{Protection, Wrapper};
pub use server::{Peer, Protocols, serve};
pub use session::{Call, Identity, Security};
pub use site::Site;

pub const CLIENT_PROTOCOL: &str = "org.apache.hadoop.yarn.api.ApplicationClientProtocolPB";
pub const MASTER_PROTOCOL: &str = "org.apache.hadoop.yarn.api.ApplicationMasterProtocolPB";
pub const CONTAINER_PROTOCOL: &str = "org.apache.hadoop.yarn.api.ContainerManagementProtocolPB";
pub const ADMIN_PROTOCOL: &str =
    "org.apache.hadoop.yarn.server.api.ResourceManagerAdministrationProtocolPB";
