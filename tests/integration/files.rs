//! A launch's `files`.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

use crate::harness::{Cluster, stdout, text, until};

/// Serves a directory on loopback, and keeps the paths that were asked for. `/stall` never answers.
fn serve(directory: PathBuf) -> (String, Arc<Mutex<Vec<String>>>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (url, asked) =
        (format!("http://{}", listener.local_addr().unwrap()), Arc::new(Mutex::new(Vec::new())));
    let noted = asked.clone();
    std::thread::spawn(move || {
        let mut stalled = Vec::new();
        for mut connection in listener.incoming().flatten() {
            let head: Vec<String> = BufReader::new(&connection)
                .lines()
                .map_while(Result::ok)
                .take_while(|line| !line.is_empty())
                .collect();
            let path = head[0].split([' ', '?']).nth(1).unwrap().to_owned();
            noted.lock().unwrap().push(path.clone());
            if path == "/stall" {
                stalled.push(connection);
                continue;
            }
            let (status, body) = fs::read(directory.join(&path[1..]))
                .map_or(("404 Not Found", Vec::new()), |body| ("200 OK", body));
            let head = format!(
                "HTTP/1.1 {status}\r\nConnection: close\r\nContent-Length: {}\r\n\r\n",
                body.len()
            );
            let _ = connection.write_all(&[head.as_bytes(), &body].concat());
        }
    });
    (url, asked)
}

fn shell(cluster: &Cluster, script: &str) -> String {
    stdout(Command::new("sh").args(["-ec", script]).current_dir(cluster.path("")).output().unwrap())
}

#[test]
fn inline_local_and_remote_files_and_archives_are_placed_for_the_containers_account() {
    let mut cluster = Cluster::start("");
    cluster.add_node_with_default_account("a", &[]);
    shell(
        &cluster,
        "umask 022; mkdir -p pack/bin; echo 'echo packed' > pack/bin/tool; chmod +x pack/bin/tool; echo local > local.txt",
    );
    shell(
        &cluster,
        "umask 022; tar czf env.tar.gz -C pack bin; python3 -m zipfile -c lib.zip local.txt",
    );
    let (url, _) = serve(cluster.path(""));
    let files = json!([
        {"path": "conf/run.sh", "content": "#!/bin/sh\necho '@node.name@'", "executable": true},
        {"path": "binary", "content_base64": "aGkK"},
        {"url": format!("file://{}", cluster.path("local.txt").display())},
        {"url": format!("{url}/env.tar.gz")},
        {"url": format!("{url}/lib.zip"), "path": "deps"},
    ]);
    let mut master = cluster.master();
    let done = master.run(json!({"files": files, "command": ["sh", "-ec", "conf/run.sh; env/bin/tool; cat binary local.txt deps/local.txt; rm -r *"]}));
    assert_eq!(
        (&done["exit_code"], master.api.logs(&done, "").as_str()),
        (&json!(0), "@node.name@\npacked\nhi\nlocal\nlocal\n"),
        "{done}"
    );

    // A URL reaches the node's credential only where the container could read it anyway.
    let credential = master.run(json!({"files": [{"url": format!("file://{}", cluster.path("a/credential").display())}], "command": ["true"]}));
    assert_eq!(
        text(&credential["diagnostics"]).contains("Permission denied"),
        nix::unistd::Uid::effective().is_root(),
        "{credential}"
    );
}

#[test]
fn a_node_fetches_once_for_an_application_or_with_a_checksum_once_for_all() {
    let cluster = Cluster::one_node(4);
    let sha256 =
        shell(&cluster, "echo pinned > pinned; echo loose > loose; sha256sum pinned | cut -c1-64");
    let (url, asked) = serve(cluster.path(""));
    let files = json!([{"url": format!("{url}/pinned"), "sha256": sha256}, {"url": format!("{url}/loose")}]);
    for _ in 0..2 {
        let mut master = cluster.master();
        // Each spoils its own copies, which no other sees.
        master.ask(json!({"id": "x", "count": 6, "launch": {"files": files, "command": ["sh", "-c", "cat pinned loose; echo x | tee pinned > loose"]}}));
        master.until("all have run", |master| master.completed.len() == 6);
        assert!(master.completed.iter().all(|done| master.api.logs(done, "") == "pinned\nloose\n"));
    }
    assert_eq!(*asked.lock().unwrap(), ["/pinned", "/loose", "/loose"]);
}

#[test]
fn a_file_that_cannot_be_had_ends_as_launch_failed_and_names_the_cause() {
    let mut cluster = Cluster::start("");
    cluster.add_node("a", &["--max-file-size", "1MiB"]);
    shell(
        &cluster,
        "echo x > small; head -c 2000000 /dev/zero > large; tar czf bomb.tgz large; mkdir in; cd in; tar cPf ../escape.tar ../small",
    );
    let (url, _) = serve(cluster.path(""));
    // Bound, so that nothing else can have the port, but not listening.
    let unused = tokio::net::TcpSocket::new_v4().unwrap();
    unused.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let closed = unused.local_addr().unwrap();

    let mut master = cluster.master();
    let at = |name: &str| json!({"url": format!("{url}/{name}")});
    let cases: [(Value, String); 9] = [
        (
            json!({"url": format!("{url}/small"), "sha256": "0".repeat(64)}),
            "checksum mismatch: its sha256 is 73cb3858".into(),
        ),
        (
            json!({"path": "a", "content": "x", "sha256": "0".repeat(64)}),
            "checksum mismatch".into(),
        ),
        (
            json!({"url": format!("http://me:hunter2@{closed}/a?key=hunter2")}),
            format!("cannot fetch http://{closed}/a: Connection refused"),
        ),
        (json!({"url": format!("https://{closed}/a")}), "Connection refused".into()),
        (json!({"url": "file:///no/such/file"}), "No such file".into()),
        (at("absent"), "404 Not Found".into()),
        (at("large"), "larger than this node's --max-file-size of 1MiB".into()),
        (at("bomb.tgz"), "unpacks to more than".into()),
        (at("escape.tar"), "\"../small\": it would leave the folder".into()),
    ];
    for (file, cause) in cases {
        let done = master.run(json!({"files": [file], "command": ["true"]}));
        let diagnostics = text(&done["diagnostics"]);
        assert!(
            done["reason"] == "launch_failed"
                && diagnostics.contains(&cause)
                && !diagnostics.contains("hunter2"),
            "{done}"
        );
    }
    assert_eq!(shell(&cluster, "find a/cache a/incoming -type f"), "");
}

#[test]
fn a_container_can_be_released_while_its_files_are_fetched() {
    let cluster = Cluster::one_node(1);
    let (url, asked) = serve(cluster.path(""));
    let mut master = cluster.master();
    master.ask(json!({"id": "x", "launch": {"files": [{"url": format!("{url}/stall")}], "command": ["true"]}}));
    until("the node is fetching", || !asked.lock().unwrap().is_empty());
    master.allocate(json!({"release": [master.allocated[0]["id"]]}));
    master.until("it has completed", |master| master.completed.len() == 1);
    assert_eq!((&master.completed[0]["reason"], master.started.len()), (&json!("released"), 0));
}
