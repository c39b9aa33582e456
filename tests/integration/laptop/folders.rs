//! `--dir`, and `--file` with a large file.

use std::fs;
use std::os::unix::fs::symlink;

use super::{MIB, stored_bytes, write};
use crate::harness::{Cluster, assert_fails, files_under, lines, noise, stdout};

#[test]
fn a_folder_arrives_with_its_modes_and_links_and_without_what_is_ignored() {
    let mut cluster = Cluster::start("");
    cluster.add_node_with_default_account("a", &["--allow-users=*"]);
    for (name, content) in [
        (".gitignore", "\u{feff}*.log\r\n/data/\r\n*.csv\r\n"),
        (".creelignore", "!wanted.csv\nnotes\n"),
        (".git/HEAD", "ref"),
        (".hidden", "kept"),
        ("a.log", ""),
        ("data/large", ""),
        ("notes", ""),
        ("other.csv", ""),
        ("wanted.csv", ""),
        ("src/.gitignore", "local\n"),
        ("src/local", ""),
        ("src/data/ü b.txt", "deep\n"),
    ] {
        write(&cluster, &format!("project/{name}"), content);
    }
    fs::create_dir(cluster.path("project/empty")).unwrap();
    symlink("src/data/ü b.txt", cluster.path("project/link")).unwrap();
    let list = "find . -mindepth 1 -printf '%y %P\\n' | LC_ALL=C sort";
    cluster.write_script("project/main.sh", &format!("{list}; cat link; echo mine >>.hidden"));
    let expected = [
        "d empty",
        "d src",
        "d src/data",
        "f .creelignore",
        "f .gitignore",
        "f .hidden",
        "f main.sh",
        "f src/.gitignore",
        "f src/data/ü b.txt",
        "f wanted.csv",
        "l link",
        "deep",
    ];
    assert_eq!(lines(cluster.creel(&["run", "--dir=project", "--", "./main.sh"])), expected);
    // What the first task wrote reaches no other.
    assert_eq!(stdout(cluster.creel(&["run", "--dir=project", "--", "cat", ".hidden"])), "kept");
    assert_fails(cluster.creel(&["run", "--dir=absent", "--", "true"]), 2, "absent");
}

#[test]
fn a_second_run_sends_and_fetches_only_what_changed() {
    let mut cluster = Cluster::one_node(1);
    write(&cluster, "project/model.bin", noise(1, 9 * MIB));
    write(&cluster, "project/version", "one");
    let script =
        format!("cmp model.bin {}; cat version", cluster.path("project/model.bin").display());
    let run = |cluster: &Cluster| {
        stdout(cluster.creel(&["run", "--dir=project", "--", "sh", "-ec", &script]))
    };
    let cached = |cluster: &Cluster| -> usize {
        let files = files_under(&cluster.path("a/cache"));
        files.iter().map(|it| fs::metadata(it).unwrap().len() as usize).sum()
    };
    assert_eq!(run(&cluster), "one");
    let before = [stored_bytes(&cluster.admin), cached(&cluster)];
    assert!(before.iter().all(|bytes| *bytes >= 9 * MIB), "{before:?}");

    // Of the same size, and at once.
    write(&cluster, "project/version", "two");
    cluster.restart_rm();
    cluster.nodes.remove("a");
    cluster.add_node("a", &[]);
    assert_eq!(run(&cluster), "two");
    let more = [stored_bytes(&cluster.admin) - before[0], cached(&cluster) - before[1]];
    assert!(more.iter().all(|bytes| *bytes < MIB / 10), "{more:?}");
}

#[test]
fn a_large_file_is_sent_and_wins_over_the_folders_own() {
    let cluster = Cluster::one_node(1);
    write(&cluster, "weights.bin", noise(2, 5 * MIB));
    write(&cluster, "project/weights.bin", "older");
    let original = cluster.path("weights.bin").display().to_string();
    let flags =
        ["run", "--dir=project", "--file=weights.bin", "--", "cmp", "weights.bin", &original];
    assert_eq!(stdout(cluster.creel(&flags)), "");
}

#[test]
fn a_pack_that_the_store_has_lost_is_sent_again() {
    let mut cluster = Cluster::start("");
    write(&cluster, "project/model.bin", noise(3, 2 * MIB));
    let run =
        |cluster: &Cluster| cluster.creel(&["run", "--dir=project", "--", "wc", "-c", "model.bin"]);
    let app = cluster.submit(&["--dir=project"], "true");
    super::large_packs(&cluster).iter().for_each(|pack| fs::remove_file(pack).unwrap());
    cluster.add_node("b", &[]);
    assert_fails(cluster.creel(&["wait", &app]), 1, "the store has lost");
    assert_eq!(stdout(run(&cluster)), format!("{} model.bin\n", 2 * MIB));
}
