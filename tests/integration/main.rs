//! Real `creel` processes, driven as a user would drive them.
#![allow(clippy::unwrap_used)]

mod access;
mod allocate_loop;
mod attempts;
mod bench;
mod chaos;
mod commands;
mod database;
mod delivery;
mod documents;
mod expiry;
mod files;
mod gangs;
mod hardware;
mod harness;
mod input;
mod isolation;
mod jobs;
mod labels;
mod launch;
mod lists;
mod locality;
mod logs;
mod maintenance;
mod overload;
mod preemption;
mod queues;
mod real_data;
mod restarts;
mod run;
