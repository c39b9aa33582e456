//! Logins, and who may run what is cached.

use std::fs;
use std::sync::{Arc, Mutex};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::json;

use super::build::{Image, digest};
use super::registry::{PASSWORD, Registry, respond, serve};
use super::{User, add_node, assert_launch_fails, cluster};
use crate::harness::{Cluster, stdout, text, until};

#[test]
#[ignore = "make test-images"]
fn a_saved_login_pulls_by_basic_authentication_and_is_shown_nowhere() {
    let (staging, cluster) = (Registry::start(), cluster(&[]));
    staging.push("app:1", &Image::saying("private"));
    let registry = staging.with_basic_auth();
    let (alice, name) = (User::new(&cluster, "alice"), registry.name("app:1"));
    assert_launch_fails(alice.run(&cluster, &name, &[]), "run `docker login`");
    alice.log_in(&registry.host, "alice", "a wrong one");
    assert_launch_fails(alice.run(&cluster, &name, &[]), "401 Unauthorized");

    alice.log_in(&registry.host, "alice", PASSWORD);
    let mut shown = stdout(alice.run(&cluster, &name, &["--", "env"]));
    // As Docker Desktop keeps it.
    let reply = json!({"Username": "alice", "Secret": PASSWORD});
    cluster.write_script(
        "docker-credential-test",
        &format!("[ \"$1 $(cat)\" = 'get {}' ] && echo '{reply}'", registry.host),
    );
    fs::write(alice.docker.join("config.json"), r#"{"credsStore": "test"}"#).unwrap();
    cluster.write("job.json", &json!({"groups": [{"name": "t", "image": name}]}).to_string());
    let mut submit = alice.command(&cluster, &["submit", "--follow", "job.json"]);
    submit.env("PATH", format!("{}:/usr/bin:/bin", cluster.path("").display()));
    assert_eq!(stdout(submit.output().unwrap()), "private\n");

    // One that is set by hand comes before Docker's.
    alice.log_in(&registry.host, "alice", "a wrong one");
    let mut set =
        alice.command(&cluster, &["secret", "set", &format!("registry:{}", registry.host)]);
    cluster.write("login", &format!("alice:{PASSWORD}\n"));
    stdout(set.stdin(fs::File::open(cluster.path("login")).unwrap()).output().unwrap());
    assert_eq!(stdout(alice.run(&cluster, &name, &[])), "private\n");

    for app in ["1", "2", "3", "4"] {
        shown += &stdout(cluster.creel(&["status", "--json", app]));
    }
    shown.extend(["/v1/events", "/v1/admin/audit"].map(|path| cluster.admin.get(path).to_string()));
    shown.extend([cluster.rm.log(), cluster.nodes["a"].log()]);
    assert!(shown.contains("CREEL_CONTAINER_ID=") && shown.contains("\"launch\""));
    for secret in
        [PASSWORD, "a wrong one", "registry_login", &STANDARD.encode(format!("alice:{PASSWORD}"))]
    {
        assert!(!shown.contains(secret), "{secret} is in {shown}");
    }
}

#[test]
#[ignore = "make test-images"]
fn a_cached_private_image_runs_for_nobody_who_could_not_pull_it() {
    let (staging, private) = (Registry::start(), Image::saying("private"));
    let pushed = staging.push("private/app:1", &private);
    let (registry, mut cluster) = (staging.with_tokens(), Cluster::start(""));
    fs::copy(registry.certificate(), cluster.path("authorities.pem")).unwrap();
    add_node(&mut cluster, "a", &[]);
    let [alice, bob, carol] = ["alice", "bob", "carol"].map(|name| User::new(&cluster, name));
    let by_digest = registry.name(&format!("private/app@{}", text(&pushed["digest"])));
    let names = [registry.name("private/app:1"), by_digest];
    alice.log_in(&registry.host, "alice", PASSWORD);
    for name in &names {
        assert_eq!(stdout(alice.run(&cluster, name, &[])), "private\n");
        assert_launch_fails(bob.run(&cluster, name, &[]), "401 Unauthorized");
    }

    // A public repository of the same registry, whose manifest names a layer that it lacks.
    let secret = &private.layers[1];
    staging.push("public/claim:1", &private);
    let links = staging
        .file_of(&secret.digest())
        .ancestors()
        .nth(5)
        .unwrap()
        .join("repositories/public/claim/_layers");
    fs::remove_dir_all(links.join(secret.digest().replace(':', "/"))).unwrap();
    assert_launch_fails(bob.run(&cluster, &registry.name("public/claim:1"), &[]), "404 Not Found");

    // A registry of Bob's own, which says that it has every layer.
    let (manifest, config, base) =
        (private.manifest().to_string(), private.config(), private.layers[0].clone());
    let own = serve(move |call, stream| match call.path.rsplit_once("/blobs/") {
        None => respond(stream, "200 OK", "", manifest.as_bytes()),
        Some((_, wanted)) if wanted == digest(&config) => respond(stream, "200 OK", "", &config),
        Some((_, wanted)) if wanted == base.digest() => respond(stream, "200 OK", "", &base.blob),
        Some(_) => respond(stream, "200 OK", "", b""),
    });
    assert_launch_fails(bob.run(&cluster, &format!("{own}/claim:1"), &[]), "digest mismatch");

    // A blob that he has, which his configuration says is the private tar.
    let mut claim = Image::saying("his own");
    claim.layers[1].diff_id = secret.diff_id.clone();
    staging.push("public/tar:1", &claim);
    assert_launch_fails(bob.run(&cluster, &registry.name("public/tar:1"), &[]), "it unpacks to");

    // Whoever may pull it shares the download too.
    let downloads = || registry.calls("GET", &format!("private/app/blobs/{}", secret.digest()));
    carol.log_in(&registry.host, "<token>", PASSWORD);
    assert_eq!(
        (stdout(carol.run(&cluster, &names[0], &[])), downloads()),
        ("private\n".to_owned(), 1)
    );
    // But not with authorities of their own, by which they could pose as the registry.
    let (dave, trust) = (User::new(&cluster, "dave"), cluster.path("authorities.pem"));
    dave.log_in(&registry.host, "alice", PASSWORD);
    let variable = format!("--env=SSL_CERT_FILE={}", trust.display());
    assert_eq!(stdout(dave.run(&cluster, &names[0], &[&variable])), "private\n");
    until("he has downloaded it", || downloads() == 2);
}

#[test]
#[ignore = "make test-images"]
fn a_login_follows_no_redirect_to_another_host_and_loopback_takes_no_proxy() {
    let (registry, cluster) = (Registry::start(), cluster(&[]));
    registry.push("app:1", &Image::saying("redirected"));
    let redirect = |host: &str, path: &str| format!("location: http://{host}{path}\r\n");
    let (logins, real) = (Arc::new(Mutex::new(Vec::new())), registry.host.clone());
    let seen = logins.clone();
    let storage = serve(move |call, stream| {
        seen.lock().unwrap().push(call.headers.get("authorization").cloned());
        respond(stream, "307 Elsewhere", &redirect(&real, &call.path), b"");
    });
    let front = serve(move |call, stream| match call.headers.get("authorization") {
        Some(_) => respond(stream, "307 Elsewhere", &redirect(&storage, &call.path), b""),
        None => respond(stream, "401 Unauthorized", "www-authenticate: Basic realm=\"r\"\r\n", b""),
    });
    let proxy = serve(|_, stream| respond(stream, "403 Forbidden", "", b""));
    let alice = User::new(&cluster, "alice");
    alice.log_in(&front, "alice", PASSWORD);
    let output = alice.run(
        &cluster,
        &format!("{front}/app:1"),
        &[&format!("--env=all_proxy=http://{proxy}")],
    );
    assert_eq!(stdout(output), "redirected\n");
    // The tag, the manifest, the configuration and two layers.
    assert_eq!(*logins.lock().unwrap(), [const { None }; 5]);
}
