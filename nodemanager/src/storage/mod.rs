//! The node's data directory: where things are in it, and what removes or archives them.

pub mod allowance;
pub mod archive;
pub mod cancel;
pub mod cleanup;
pub mod copies;
pub mod holdings;
pub mod layers;
pub mod layout;
pub mod manifest;
pub mod measure;
pub mod quota;
pub mod spares;
pub mod tree;
