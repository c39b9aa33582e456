//! Who may speak YARN's RPC, the limits on it, and `creel yarn-env`.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use creel_common::credentials::Secret;
use creel_common::ids::ContainerId;
use creel_common::server::Listener;
use creel_hadoop::messages::*;
use creel_hadoop::{
    CLIENT_PROTOCOL, CONTAINER_PROTOCOL, Call, Exception, MASTER_PROTOCOL, Peer, Protocols,
};
use serde_json::json;
use tokio::sync::Semaphore;

use crate::harness::rpc::{Rpc, assert_throws, yarn_access};
use crate::harness::yarn_master::{YarnMaster, row, shell};
use crate::harness::{Cluster, assert_fails, stdout, text, until};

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
        assert_throws(call(Some(tokens[own])), "YarnException", "does not support \"nonsense\"");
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
        "YarnException",
        "not this token's",
    );
    let about = AboutApplication { id: kill.id.clone() };
    assert_throws(
        bob.call::<Empty>("getApplicationReport", &about),
        "YarnException",
        "not this token's",
    );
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
fn a_gateways_token_submits_only_once_it_names_a_user() {
    let cluster = Cluster::with_yarn("");
    let gateway = cluster.issue(json!({"role": "user", "user": "hue", "may_act_for": ["alice"]}));
    let unmanaged = SubmissionContext { is_unmanaged: true, ..Default::default() };
    let mut unbound = Rpc::client(&gateway);
    let id = unbound.call::<NewApplication>("getNewApplication", &Empty {}).unwrap().id;
    let request = SubmitRequest { context: SubmissionContext { id, ..unmanaged.clone() } };
    let submitted = unbound.call::<Empty>("submitApplication", &request);
    assert_throws(submitted, "YarnException", "--on-behalf-of");

    let bind = |user| cluster.creel_as(&gateway, &["yarn-env", "conf", "--on-behalf-of", user]);
    assert_fails(bind("bob"), 1, "bob");
    stdout(bind("alice"));
    let saved = Credentials::read(&fs::read(cluster.path("conf/private/tokens")).unwrap()).unwrap();
    let address = yarn_access(&gateway).0;
    let mut bound = Rpc::open(&address, CLIENT_PROTOCOL, saved.each_token().next()).unwrap();
    let id = bound.submit(unmanaged);
    assert_eq!(bound.report(&id).user, "alice");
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
    let bytes = fs::read(file).unwrap();
    assert!(bytes.starts_with(b"HDTS\0"), "Hadoop 2 reads no other format");
    let saved = Credentials::read(&bytes).unwrap().tokens.remove(0).token.unwrap();
    assert_eq!((saved.password, saved.service), (token.password, address));

    cluster.write("yarn-site.xml", "<configuration/>");
    assert_fails(cluster.creel(&["yarn-env", "."]), 1, "was not written by this command");
}

#[test]
fn a_task_has_its_own_variables_whatever_its_master_passes_on() {
    let cluster = Cluster::with_yarn("");
    let mut master = YarnMaster::unmanaged(&cluster, Default::default());
    let names = "CONTAINER_ID LOG_DIRS LOCAL_DIRS NM_HOST NM_PORT PWD HOME USER JVM_PID CREEL_CONTAINER_ID \
        HADOOP_TOKEN_FILE_LOCATION CUDA_VISIBLE_DEVICES OTHER";
    let mut launch = shell(
        "{ env | grep masters; echo $CONTAINER_ID; head -c 5 container_tokens | od -An -tx1; } 1><LOG_DIR>/stdout",
    );
    launch.tokens = b"HDTS\x01\0".into();
    let entry = |name: &str| TextEntry { key: name.to_owned(), value: "masters".to_owned() };
    launch.environment = names.split(' ').map(entry).collect();
    let grant = master.ask([row("*", 1, true)]).remove(0);
    assert_eq!(master.run(&grant, launch).exit_status, 0);
    let id = ContainerId::from(&grant.id);
    assert_eq!(
        cluster.admin.logs(&json!({"id": id}), ""),
        format!("OTHER=masters\n{id}\n 48 44 54 53 00\n")
    );
}

/// Counts the calls of `wait` that are being worked on, and holds each until it is let go.
struct Slow(&'static AtomicUsize, &'static Semaphore);

impl Protocols for Slow {
    fn password(&self, _: &str) -> Result<Secret, Exception> {
        Ok("password".parse().unwrap())
    }

    fn admit(&self, _: &Peer, _: &str) -> Result<(), Exception> {
        Ok(())
    }

    async fn answer(&self, _: &Peer, call: Call<'_>) -> Result<Vec<u8>, Exception> {
        if call.method == "wait" {
            assert!(self.0.fetch_add(1, SeqCst) < 32, "a token has 32 turns");
            self.1.acquire().await.unwrap().forget();
            self.0.fetch_sub(1, SeqCst);
        }
        Ok(vec![])
    }
}

#[test]
fn a_token_has_its_turns_however_many_connections_it_opens() {
    static AT_WORK: AtomicUsize = AtomicUsize::new(0);
    static GATE: Semaphore = Semaphore::const_new(0);
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let listener = runtime.block_on(Listener::bind("127.0.0.1:0", Some(200))).unwrap();
    let address = listener.address().to_string();
    let rpc = creel_hadoop::serve(Slow(&AT_WORK, &GATE), Default::default());
    runtime.spawn(listener.serve_with(Default::default(), vec![rpc]));
    let open = |identifier| {
        let token = Token::new("", identifier, &"password".parse().unwrap(), "");
        Rpc::open(&address, CLIENT_PROTOCOL, Some(&token)).unwrap()
    };
    let mut noisy = Vec::from_iter((0..40).map(|_| open("noisy")));
    noisy.iter_mut().for_each(|rpc| rpc.begin("wait", &Empty {}));
    until("it has all its turns", || AT_WORK.load(SeqCst) >= 32);
    open("quiet").call::<Empty>("other", &Empty {}).unwrap();
    GATE.add_permits(noisy.len());
    noisy.iter_mut().for_each(|rpc| _ = rpc.receive::<Empty>().unwrap());
}
