//! The protobuf messages, with only the fields that Creel uses. An enum is its number.
//!
//! `required` means here that a field is always sent, and has its default where it was not.

macro_rules! messages {
    ($($(#[$about:meta])* $name:ident { $($tag:tt $field:ident: $type:ty [$($form:tt)*],)* })*) => {$(
        $(#[$about])*
        #[derive(Clone, PartialEq, prost::Message)]
        pub struct $name {
            $(#[prost($($form)*, tag = $tag)] pub $field: $type,)*
        }
    )*};
}

mod client;
mod containers;
mod framing;
pub(crate) mod hdfs;
mod master;
mod nodes;
mod records;

pub use client::*;
pub use containers::*;
pub use framing::*;
pub use master::*;
pub use nodes::*;
pub use records::*;
