//! What a container sees of its image.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};

use serde_json::json;
use tar::EntryType;

use super::build::{Image, Layer, Tar};
use super::registry::Registry;
use super::{User, assert_launch_fails, cluster};
use crate::harness::{assert_fails, items, lines, stdout, text};
use crate::yarn_rest;

#[test]
#[ignore = "make test-images"]
fn a_command_has_the_images_entrypoint_environment_and_directory_under_its_users_account() {
    let (registry, cluster) = (Registry::start(), cluster(&[]));
    let process = json!({
        "Entrypoint": ["echo", "entry"], "Cmd": ["default"], "WorkingDir": "/srv", "User": "root",
        "Env": ["PATH=/usr/bin", "A=image", "B=image", "CREEL_NODE_NAME=forged", "CUDA_VISIBLE_DEVICES=0"],
    });
    let own = Tar::default().entry(EntryType::Regular, "srv/tool", 0o4700, b"").packed("gzip");
    let pushed = registry.push("app:1", &Image { process, ..Image::of([Layer::busybox(), own]) });
    let (alice, name) = (User::new(&cluster, "alice"), registry.name("app:1"));
    let run = |rest: &[&str]| stdout(alice.run(&cluster, &name, rest));
    assert_eq!(run(&[]), "entry default\n");
    assert_eq!(run(&["--", "given", "@task.index@"]), "entry given 0\n");
    assert_eq!(run(&["--entrypoint=pwd"]), "/srv\n");
    assert_eq!(run(&["--entrypoint=", "--chdir=/usr", "--", "pwd"]), "/usr\n");
    let script = "echo $A $B $PATH $CREEL_NODE_NAME [$JAVA_HOME] [$CUDA_VISIBLE_DEVICES]; stat -c '%u %a' tool
        [ $(id -u) != 0 ] && id -un; touch /srv/new || echo read-only; touch ~/a /tmp/a && echo writable";
    assert_eq!(
        run(&["--entrypoint=sh", "--env=B=own", "--", "-c", script]),
        "image own /usr/bin a [] []\n0 755\nalice\nread-only\nwritable\n"
    );
    let status = lines(cluster.creel(&["status", "1"]));
    assert!(status.contains(&format!("Image: {name}@{}", text(&pushed["digest"]))), "{status:?}");

    registry.push("bare:1", &Image::of([Layer::busybox()]));
    assert_launch_fails(
        alice.run(&cluster, &registry.name("bare:1"), &[]),
        "no entrypoint or command",
    );
    cluster.write("sent.txt", "beside it\n");
    let sent = ["--file=sent.txt", "--", "cat", "sent.txt"];
    assert_eq!(stdout(alice.run(&cluster, &registry.name("bare:1"), &sent)), "beside it\n");
}

#[test]
#[ignore = "make test-images"]
fn higher_layers_delete_and_replace_however_they_are_compressed() {
    let (registry, cluster) = (Registry::start(), cluster(&[]));
    let names = ["t/gone", "t/kept", "t/tree/a", "t/opaque/a", "t/again/a", "t/back"];
    let low =
        names.into_iter().fold(Tar::default(), |tar, name| tar.file(name, "low")).packed("gzip");
    let repeated = Tar::default().file("t/twice", "repeated\n").packed("cat");
    let high = Tar::default().file("t/.wh.gone", "").file("t/.wh.tree", "").file("t/.wh.twice", "");
    let high =
        high.file("t/opaque/b", "").file("t/opaque/.wh..wh..opq", "").file("t/opaque/.wh.a", "");
    let high = high.file("t/again/b", "").file("t/.wh.again", "").file("t/.wh.back", "");
    // What overlayfs would take as its own orders has no effect.
    let high = high.entry(EntryType::Char, "t/kept", 0, b"").file("t/back", "high\n");
    let high =
        high.entry(EntryType::XHeader, "pax", 0, b"41 SCHILY.xattr.trusted.overlay.opaque=y\n");
    let high = high.entry(EntryType::Directory, "t", 0o700, b"").packed("zstd");
    registry.push(
        "app:1",
        &Image::of([Layer::busybox(), low.clone(), repeated.clone(), high, repeated]),
    );
    let alice = User::new(&cluster, "alice");
    let list = ["--", "sh", "-c", "cd /t; find . ! -type d; cat back twice"];
    let mut found = lines(alice.run(&cluster, &registry.name("app:1"), &list));
    found.sort();
    assert_eq!(
        found,
        ["./again/b", "./back", "./kept", "./opaque/b", "./twice", "high", "repeated"]
    );

    let wipe = Tar::default().file(".wh..wh..opq", "").packed("gzip");
    registry.push("wiped:1", &Image::of([low, wipe, Layer::busybox()]));
    assert_fails(
        alice.run(&cluster, &registry.name("wiped:1"), &["--", "ls", "/t"]),
        1,
        "No such file",
    );
}

#[test]
#[ignore = "make test-images"]
fn a_mount_has_the_rights_of_the_users_account() {
    let (registry, cluster) = (Registry::start(), cluster(&[]));
    registry.push("app:1", &Image::of([Layer::busybox()]));
    for (folder, mode) in
        [("open", 0o777), ("roots", 0o755), ("closed", 0o700), ("closed/inner", 0o777)]
    {
        fs::create_dir(cluster.path(folder)).unwrap();
        fs::set_permissions(cluster.path(folder), PermissionsExt::from_mode(mode)).unwrap();
    }
    cluster.write("roots/input", "given\n");
    let (alice, name) = (User::new(&cluster, "alice"), registry.name("app:1"));
    let script = "cat /in/input > /deep/out/copy; touch /in/a || touch /seen/a || cat /seen/copy";
    let mounts = ["--mount=roots:/in", "--mount=./open:/deep/out", "--mount=open:/seen:ro"];
    let copied = alice.run(&cluster, &name, &[&mounts[..], &["--", "sh", "-c", script]].concat());
    assert_eq!(stdout(copied), "given\n");
    assert_ne!(cluster.path("open/copy").metadata().unwrap().uid(), 0);
    let refused = alice.run(&cluster, &name, &["--mount=closed/inner:/in", "--", "true"]);
    assert_launch_fails(refused, "Permission denied");
}

#[test]
#[ignore = "make test-images"]
fn python_runs_from_an_image_for_a_job_file_and_for_a_yarn_application() {
    let (registry, cluster) = (Registry::start(), cluster(&[]));
    let process = json!({"Env": ["FROM=the image"], "WorkingDir": "/not/in/a/layer"});
    registry.push("python:3", &Image { process, ..Image::of([Layer::python()]) });
    let (alice, name) = (User::new(&cluster, "alice"), registry.name("python:3"));
    let code = "import getpass, multiprocessing, os, pwd, socket, tempfile, zlib
with multiprocessing.Pool(2) as pool, tempfile.TemporaryFile():
    print(sum(pool.map(abs, [-1, -2])), pwd.getpwuid(os.getuid()).pw_name, os.path.exists('/usr/bin/env'), socket.gethostbyname('localhost'))";
    let group = json!({"name": "t", "count": 2, "image": name, "command": ["python3", "-c", code]});
    cluster.write("job.json", &json!({"groups": [group]}).to_string());
    let output = alice.command(&cluster, &["submit", "--follow", "job.json"]).output().unwrap();
    assert_eq!(stdout(output), "3 alice False 127.0.0.1\n".repeat(2));

    let id = yarn_rest::new_id(&alice.api);
    let entry = |key: &str, value: &str| json!({"key": format!("YARN_CONTAINER_RUNTIME_{key}"), "value": value});
    let entries = [
        entry("TYPE", "docker"),
        entry("DOCKER_IMAGE", &name),
        entry("DOCKER_MOUNTS", "/usr/share:/host:ro"),
    ];
    let spec = json!({"am-container-spec": {"environment": {"entry": entries}}});
    let command = "[ -d /host/doc -a -f container_tokens ] && python3 -c 'print(6 * 7)' 1><LOG_DIR>/stdout; echo $FROM 1>><LOG_DIR>/stdout";
    assert_eq!(yarn_rest::submit(&alice.api, &id, command, spec).status, 202);
    cluster.ended(&id);
    let containers = alice.api.get(&format!("/v1/apps/{id}/containers"));
    assert_eq!(
        alice.api.logs(&items(&containers["items"])[0], ""),
        "42\nthe image\n",
        "{containers}"
    );
}

#[test]
#[ignore = "make test-images"]
fn a_folder_outputs_and_a_shell_are_in_the_containers_own_directory_and_not_the_images() {
    let (registry, cluster) = (Registry::start(), cluster(&[]));
    let process = json!({"WorkingDir": "/srv", "Entrypoint": ["sh", "-c"]});
    registry.push("app:1", &Image { process, ..Image::saying("inside") });
    let (alice, name) = (User::new(&cluster, "alice"), registry.name("app:1"));
    let resumes = "[ -e step ] && exec cat step; cp /word step; exit 1";
    let flags = ["--output=step", "--retries=1", "--", resumes];
    assert_eq!(stdout(alice.run(&cluster, &name, &flags)), "inside\n");

    fs::create_dir(cluster.path("project")).unwrap();
    cluster.write("project/file", "sent\n");
    let words = ["shell", "--image", &name, "--dir=project", "--", "cat", "file", "/word"];
    assert_eq!(stdout(alice.command(&cluster, &words).output().unwrap()), "sent\ninside\n");
}
