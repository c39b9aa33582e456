//! A job's way from a laptop and back: its files, secrets, terminal and results.

mod folders;
mod interruptions;
mod job_control;
mod results;
mod secrets;
mod sessions;
mod stdin;
mod storage;
mod sweeps;

use std::fs;
use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Output, Stdio};

use crate::harness::{Api, Cluster, files_under, items, text};

const MIB: usize = 1 << 20;

fn write(cluster: &Cluster, name: &str, content: impl AsRef<[u8]>) {
    let path = cluster.path(name);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, content).unwrap();
}

/// The paths of the files in a folder, from there.
fn listing(cluster: &Cluster, folder: &str) -> Vec<String> {
    let top = cluster.path(folder);
    let name = |path: PathBuf| path.strip_prefix(&top).unwrap().display().to_string();
    files_under(&top).into_iter().map(name).collect()
}

fn stored_bytes(user: &Api) -> usize {
    user.get("/v1/storage")["bytes"].as_u64().unwrap() as usize
}

/// The files of the store that may hold a whole chunk.
fn large_packs(cluster: &Cluster) -> Vec<PathBuf> {
    let is_large = |path: &PathBuf| fs::metadata(path).is_ok_and(|it| it.len() > MIB as u64);
    files_under(&cluster.path("rm/store")).into_iter().filter(is_large).collect()
}

/// Who did `action`, each time.
fn audited(cluster: &Cluster, action: &str) -> Vec<String> {
    let all = cluster.admin.get("/v1/admin/audit");
    let entries = items(&all["items"]).iter().filter(|it| it["action"] == action);
    entries.map(|it| text(&it["user"]).to_owned()).collect()
}

fn with_input(command: &mut Command, input: &[u8]) -> Output {
    let piped = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = piped.spawn().unwrap();
    let mut stdin = child.stdin.take().unwrap();
    std::thread::scope(|scope| {
        // It may have no need of it all.
        scope.spawn(move || stdin.write_all(input).ok());
        child.wait_with_output().unwrap()
    })
}
