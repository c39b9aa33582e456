//! What the resource manager and the node manager do alike as daemons.

mod data_dir;
mod extract;
mod listen;
mod process;
mod respond;

pub use data_dir::{DataDir, read_secret, write_private};
pub use extract::{Body, MAX_BODY_BYTES, Query, bearer_token, path_parameter};
pub use listen::Listener;
pub use process::{raise_open_file_limit, termination};
pub use respond::plain_text;
