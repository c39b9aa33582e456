//! The scheduler through its public interface, with time under the tests' control.
#![allow(clippy::unwrap_used)]

mod attempts;
mod cluster;
mod counts;
mod fairness;
mod life_cycle;
mod locality;
mod properties;
mod restrictions;
