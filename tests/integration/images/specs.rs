//! What the resource manager and the client make of images. These need no root and no registry.

use creel_common::launch::Digest;
use serde_json::json;

use crate::harness::{Cluster, assert_fails, text};

#[test]
fn a_spec_is_checked_and_says_what_it_needs() {
    let cluster = Cluster::start("");
    let mut master = cluster.master();
    let launch = json!({"image": "python", "mounts": ["/a/:/b:ro"]});
    master.ask(json!({"id": "a", "launch": launch}));
    let request = master.get("/requests/a");
    assert_eq!(request["needs_capabilities"], json!(["image", "sandbox"]));
    assert_eq!(
        request["launch"],
        json!({"command": [], "image": "docker.io/library/python:latest", "mounts": ["/a:/b:ro"]})
    );

    for (launch, field) in [
        (json!({}), "command"),
        (json!({"image": "Python"}), "image"),
        (json!({"image": "python", "entrypoint": []}), "command"),
        (json!({"image": "python", "command": ["/proc/self/exe", "am"]}), "image"),
        (json!({"command": ["true"], "mounts": ["a:/b"]}), "mounts[0]"),
    ] {
        let call = json!({"ask": [{"id": "b", "launch": launch}]});
        let problem = master.api.send("POST", &master.path("/allocate"), call).problem(422);
        assert_eq!(problem["field"], format!("ask[0].launch.{field}"), "{problem}");
    }
    assert_fails(cluster.creel(&["run", "--mount=../a:b", "--", "true"]), 2, "must be absolute");
}

#[test]
fn the_first_digest_that_any_node_finds_for_a_tag_stands() {
    let mut cluster = Cluster::with_nodes("", &[("a", "r1"), ("b", "r1")], 1);
    let mut master = cluster.master();
    let [a, b] = ["a", "b"].map(|name| {
        let credential = cluster.read(&format!("{name}/credential"));
        let path = format!("/v1/containers/{}/image", text(&master.occupy(name, 1)));
        (cluster.admin.with_token(Some(credential.trim())), path)
    });
    let [first, second] = [1, 2].map(|byte| json!(Digest::from_sha256([byte; 32])));
    let call = |digest: &serde_json::Value| json!({"image": "python:3", "digest": digest});
    assert_eq!(a.0.post(&a.1, call(&json!(null)))["digest"], json!(null));
    b.0.send("POST", &a.1, call(&second)).problem(404);
    assert_eq!(a.0.post(&a.1, call(&first))["digest"], first);
    cluster.restart_rm();
    assert_eq!(b.0.post(&b.1, call(&second))["digest"], first);
    assert_eq!(master.get("")["images"], json!({"docker.io/library/python:3": first}));
}
