//! Real `creel` processes, driven as a user would drive them.
#![allow(clippy::unwrap_used)]

mod access;
mod commands;
mod delivery;
mod documents;
mod expiry;
mod harness;
mod input;
mod launch;
mod lists;
mod locality;
mod restarts;
