//! The scheduler through its public interface, with time under the tests' control.
#![allow(clippy::unwrap_used)]

mod accounting;
mod admission;
mod attempts;
mod cached;
mod caps;
mod charging;
mod cluster;
mod counts;
mod disk;
mod draining;
mod explaining;
mod fairness;
mod gangs;
mod hardware;
mod life_cycle;
mod limits;
mod locality;
mod masters;
mod partitions;
mod preemption;
mod priority;
mod properties;
mod queue_access;
mod reloading;
mod remedies;
mod replaying;
mod reservations;
mod resizing;
mod restoring;
mod restrictions;
mod scale;
mod sharing_properties;
