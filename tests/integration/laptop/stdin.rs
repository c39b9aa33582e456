//! What `creel run` does with its stdin.

use std::io::Write;
use std::process::Stdio;

use nix::sys::signal::Signal;

use super::{MIB, with_input};
use crate::harness::{Cluster, Running, noise, stdout};

#[test]
fn a_single_task_reads_it_all_at_each_attempt_and_several_read_none() {
    let cluster = Cluster::one_node(2);
    let input = noise(1, 3 * MIB);
    assert!(with_input(&mut cluster.command(&["run", "--", "cat"]), &input).stdout == input);
    let run = |words: &[&str]| stdout(with_input(cluster.command(&["run"]).args(words), b"a\nb\n"));
    let fails_once =
        format!("wc -l >>{}; [ $CREEL_TASK_ATTEMPT = 2 ]", cluster.path("read").display());
    run(&["--retries=1", "--", "sh", "-c", &fails_once]);
    assert_eq!(cluster.read("read"), "2\n2\n");
    assert_eq!(run(&["--no-stdin", "--", "wc", "-l"]), "0\n");
    assert_eq!(run(&["-n2", "--", "cat"]), "");
    assert_eq!(
        stdout(with_input(&mut cluster.command(&["run", "--", "echo", "unread"]), &input)),
        "unread\n"
    );
}

#[test]
fn it_goes_on_through_a_restart_of_both_daemons() {
    let mut cluster = Cluster::start("");
    cluster.add_node("a", &[]);
    let mut run = Running::start(cluster.command(&["run", "--", "cat"]).stdin(Stdio::piped()));
    let mut stdin = run.process.stdin.take().unwrap();
    writeln!(stdin, "before").unwrap();
    assert_eq!(run.line(), "before");
    cluster.node("a").end(Signal::SIGKILL);
    writeln!(stdin, "during").unwrap();
    cluster.restart_rm();
    cluster.add_node("a", &[]);
    writeln!(stdin, "after").unwrap();
    drop(stdin);
    let (code, lines, notes) = run.end();
    assert_eq!((code, lines), (Some(0), vec!["during".to_owned(), "after".to_owned()]), "{notes}");
}
