//! Who may speak YARN's RPC, the limits on it, `creel yarn-env`, and the proxy for masters' pages.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::PermissionsExt;

use creel_hadoop::messages::*;
use creel_hadoop::{CLIENT_PROTOCOL, CONTAINER_PROTOCOL, MASTER_PROTOCOL};
use serde_json::json;

use crate::harness::rpc::{Rpc, assert_throws, yarn_access};
use crate::harness::yarn_master::{YarnMaster, row, shell};
use crate::harness::{Api, Cluster, assert_fails, stdout, text};

#[test]
fn each_protocol_takes_only_its_own_token() {
    let cluster = Cluster::with_yarn("");
    let (address, user_token) = yarn_access(&cluster.admin);
    let [mut master, mut other] =
        [(); 2].map(|()| YarnMaster::unmanaged(&cluster, Default::default()));
    let both = master.ask([row("*", 2, true)]);
    let tokens = [
        &user_token,
        &master.token,
        master.node_token(&both[0]),
        master.node_token(&both[1]),
        &both[0].token,
    ];
    let node = both[0].node.address();
    for (own, (address, protocol)) in
        [(&address, CLIENT_PROTOCOL), (&address, MASTER_PROTOCOL), (&node, CONTAINER_PROTOCOL)]
            .into_iter()
            .enumerate()
    {
        let call =
            |token| Rpc::open(address, protocol, token)?.call::<Empty>("nonsense", &Empty {});
        let forged = Token { password: b"wrong".into(), ..tokens[own].clone() };
        assert_throws(
            call(Some(tokens[own])),
            "RpcNoSuchMethodException",
            "does not support \"nonsense\"",
        );
        assert_throws(call(None), "AccessControlException", "needs");
        assert_throws(call(Some(&forged)), "InvalidToken", "not one of this cluster's");
        for token in tokens.iter().filter(|it| **it != tokens[own]) {
            let thrown = call(Some(token)).unwrap_err();
            assert!(
                thrown.starts_with("InvalidToken") || thrown.starts_with("AccessControl"),
                "{thrown}"
            );
        }
        let as_bearer = cluster.admin.with_token(str::from_utf8(&tokens[own].password).ok());
        as_bearer.send("GET", "/v1/nodes", "").problem(401);
    }

    let misplaced = YarnContainer { token: both[1].token.clone(), ..both[0].clone() };
    assert_throws(
        master.start(&misplaced, shell("true")),
        "InvalidToken",
        "not issued for this node",
    );
    other.ask([row("*", 2, true)]);
    assert_throws(
        other.start(&both[0], shell("true")),
        "AccessControlException",
        "is not a container of",
    );

    let issued = cluster.admin.post("/v1/admin/tokens", json!({"role": "user", "user": "bob"}));
    let mut bob = Rpc::client(&cluster.admin.with_token(Some(text(&issued["token"]))));
    let kill = KillRequest { id: master.app.into(), ..Default::default() };
    assert_throws(
        bob.call::<Empty>("forceKillApplication", &kill),
        "AccessControlException",
        "not this token's",
    );
    assert_eq!(bob.report(&kill.id).master_token, None);
    assert_eq!(bob.call::<ApplicationReports>("getApplications", &Empty {}).unwrap().items, []);
    cluster.admin.send("DELETE", &format!("/v1/admin/tokens/{}", text(&issued["id"])), "").json();
    assert_throws(bob.call::<Empty>("getClusterMetrics", &Empty {}), "InvalidToken", "was revoked");
}

#[test]
fn claimed_names_are_trusted_only_when_set_loudly_and_never_for_a_master() {
    let cluster = Cluster::with_yarn("[yarn]\ntrust_user_names = true");
    let (address, _) = yarn_access(&cluster.admin);
    let mut alice = Rpc::open(&address, CLIENT_PROTOCOL, None).unwrap();
    let id = alice.submit(SubmissionContext { is_unmanaged: true, ..Default::default() });
    assert_eq!(alice.report(&id).user, "alice");
    assert!(cluster.rm.log().contains("WARN yarn.trust_user_names is on: ANYONE"));
    let call =
        Rpc::open(&address, MASTER_PROTOCOL, None).unwrap().call::<Empty>("allocate", &Empty {});
    assert_throws(call, "AccessControlException", "YARN_AM_RM_TOKEN");
}

#[test]
fn large_frames_junk_and_silence_end_a_connection() {
    let cluster = Cluster::with_yarn("");
    let (address, _) = yarn_access(&cluster.admin);
    let stranger = |bytes: &[u8]| {
        let mut socket = TcpStream::connect(&address).unwrap();
        socket.write_all(bytes).unwrap();
        Rpc { socket, retry_count: 0 }
    };
    let mut silent = stranger(b"hrpc\x09\0\xdf");
    for (bytes, class, part) in [
        (&b"hrpc\x08\0\0"[..], "VersionMismatch", "version 9"),
        (b"hrpc\x09\0\0\0\0\x40\x01", "RpcServerException", "the limit is 16384"),
        (b"hrpc\x09\0\0\0\0\0\x02\x01\xff", "RpcServerException", "decode"),
    ] {
        assert_throws(stranger(bytes).receive::<Empty>(), class, part);
    }
    let mut known = Rpc::client(&cluster.admin);
    let swollen = ApplicationsRequest { tags: vec![String::new(); 600_000], ..Default::default() };
    assert_throws(
        known.call::<Empty>("getApplications", &swollen),
        "YarnException",
        "500000 fields",
    );
    known.socket.write_all(&u32::MAX.to_be_bytes()).unwrap();
    assert_throws(known.receive::<Empty>(), "RpcServerException", "the limit is 4194304");
    let admin_protocol = Rpc::open(&address, "ResourceManagerAdministrationProtocolPB", None);
    assert_throws(
        admin_protocol.unwrap().receive::<Empty>(),
        "RpcNoSuchProtocolException",
        "does not serve",
    );
    assert_eq!(silent.socket.read(&mut [0]).unwrap(), 0);
}

#[test]
fn yarn_env_keeps_the_token_private_and_replaces_only_its_own_files() {
    assert_fails(Cluster::start("").creel(&["yarn-env", "conf"]), 1, "--yarn-listen");
    let cluster = Cluster::with_yarn("");
    let (address, token) = yarn_access(&cluster.admin);
    stdout(cluster.creel(&["yarn-env", "it's conf"]));
    let script =
        stdout(cluster.creel(&["yarn-env", "it's conf"])) + "cat \"$HADOOP_CONF_DIR\"/*.xml";
    let site = stdout(std::process::Command::new("sh").args(["-c", &script]).output().unwrap());
    assert!(site.contains(&format!("<name>yarn.resourcemanager.address</name><value>{address}<")));
    let file = cluster.path("it's conf/private/tokens");
    assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    let saved =
        Credentials::read(&fs::read(file).unwrap()).unwrap().tokens.remove(0).token.unwrap();
    assert_eq!((saved.password, saved.service), (token.password, address));

    cluster.write("yarn-site.xml", "<configuration/>");
    assert_fails(cluster.creel(&["yarn-env", "."]), 1, "was not written by this command");
}

#[test]
fn the_proxy_shows_a_masters_page_only_to_its_managers_and_only_from_its_machine() {
    let cluster = Cluster::with_yarn("");
    let page = TcpListener::bind("127.0.0.1:0").unwrap();
    let tracking_url = page.local_addr().unwrap().to_string();
    let moved = format!("302 Found\r\nlocation: http://{tracking_url}/jobs/?a=1");
    let server = std::thread::spawn(move || {
        [&*moved, "200 OK\r\nset-cookie: a=b", "200 OK"].map(|status| {
            let mut socket = page.accept().unwrap().0;
            let lines =
                BufReader::new(&socket).lines().map(Result::unwrap).take_while(|it| !it.is_empty());
            let head = Vec::from_iter(lines).join("\n");
            write!(socket, "HTTP/1.1 {status}\r\nconnection: close\r\n\r\nthe page").unwrap();
            head
        })
    });
    let master =
        YarnMaster::unmanaged(&cluster, RegisterRequest { tracking_url, ..Default::default() });
    let url = Rpc::client(&cluster.admin).report(&master.app.into()).tracking_url;
    let (origin, path) = url.split_at(url.find("/proxy").unwrap());
    let at_proxy = |api: &Api| Api::new(origin, api.token.as_deref()).send("GET", path, "");

    let challenge =
        cluster.admin.with_token(None).send("GET", &format!("/proxy/redirect/{}", master.app), "");
    assert_eq!(challenge.headers["www-authenticate"], format!("Basic realm=\"{}\"", master.app));
    at_proxy(&cluster.user("bob")).problem(403);
    let shown = at_proxy(&cluster.admin);
    assert_eq!((&*shown.text, shown.headers.get("set-cookie")), ("the page", None));
    assert_eq!(cluster.admin.send("GET", path, "").headers["content-security-policy"], "sandbox");
    let [_, followed, _] = server.join().unwrap();
    assert!(
        followed.starts_with("GET /jobs/?a=1 ") && followed.contains("proxy-user=admin"),
        "{followed}"
    );
    assert!(!followed.contains("authorization"));

    // An application from the native API, of whose machine nothing is known.
    let native = cluster.master();
    native.api.post(&native.path("/register"), json!({"tracking_url": cluster.nodes["a"].url}));
    let refusal = cluster.admin.send("GET", &format!("/proxy/{}/", native.id), "").problem(502);
    assert!(text(&refusal["detail"]).contains("is known to run there"), "{refusal}");
}
