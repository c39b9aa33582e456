//! The server's side of Hadoop's RPC, and YARN's messages in Creel's terms.
//!
//! [`session`] reads frames and has no I/O. [`serve`] runs one over a socket.

mod context;
mod convert;
pub mod credentials;
mod decode;
pub mod digest;
mod exception;
pub mod messages;
mod server;
pub mod session;

pub use convert::status_of;
pub use exception::{Class, Exception};
pub use prost::Message;
pub use server::{Peer, Protocols, serve};
pub use session::{Call, Identity};

pub const CLIENT_PROTOCOL: &str = "org.apache.hadoop.yarn.api.ApplicationClientProtocolPB";
pub const MASTER_PROTOCOL: &str = "org.apache.hadoop.yarn.api.ApplicationMasterProtocolPB";
pub const CONTAINER_PROTOCOL: &str = "org.apache.hadoop.yarn.api.ContainerManagementProtocolPB";
