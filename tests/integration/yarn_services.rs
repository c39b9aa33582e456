//! YARN's auxiliary services: MapReduce's shuffle, and an operator's own.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;

use base64::prelude::{BASE64_STANDARD, Engine};
use creel_hadoop::messages::*;
use nix::sys::signal::Signal;
use ring::hmac;

use crate::harness::rpc::{Rpc, assert_throws};
use crate::harness::yarn_master::{YarnMaster, row, shell};
use crate::harness::{Cluster, PATIENCE, is_alive, noise, signal, stdout, text, until, until_some};

const SHUFFLE: &str = "mapreduce_shuffle";

fn needing(service: &str, data: &[u8], command: &str) -> ContainerLaunchContext {
    let service_data = vec![ServiceEntry { name: service.to_owned(), data: data.into() }];
    ContainerLaunchContext { service_data, ..shell(command) }
}

fn grant_on(master: &mut YarnMaster, node: &str) -> YarnContainer {
    master.ask([row(node, 1, true), row("*", 1, false)]).remove(0)
}

fn hash(key: &str, text: &str) -> String {
    let key = hmac::Key::new(hmac::HMAC_SHA1_FOR_LEGACY_USE_ONLY, key.as_bytes());
    BASE64_STANDARD.encode(hmac::sign(&key, text.as_bytes()))
}

/// A MapReduce job, whose maps have run on node a.
struct Job {
    master: YarnMaster,
    port: u16,
}

impl Job {
    /// `script` runs in the folder of its maps' outputs.
    fn run(cluster: &Cluster, key: &str, script: &str) -> Self {
        let mut master = YarnMaster::unmanaged(cluster, Default::default());
        let grant = grant_on(&mut master, "a");
        // A token's identifier, password, kind and service, each after its length.
        let token = [b"\x03job", &[key.len() as u8][..], key.as_bytes(), b"\0\0"].concat();
        let script = format!("mkdir $LOCAL_DIRS/output && cd $LOCAL_DIRS/output && {script}");
        let launch = needing(SHUFFLE, &token, &script);
        let items = vec![StartRequest { launch, token: grant.token.clone() }];
        let started: StartResponse =
            master.node_of(&grant).call("startContainers", &StartRequests { items }).unwrap();
        assert_eq!((&*started.services[0].name, master.completion().exit_status), (SHUFFLE, 0));
        let port = u32::from_be_bytes(started.services[0].data[..].try_into().unwrap());
        Self { master, port: port.try_into().unwrap() }
    }

    /// As a reducer that has `key` does. The error is the status.
    fn fetch(&self, key: &str, reducer: u32, maps: &str) -> Result<Vec<u8>, u16> {
        let job = self.master.app.to_string().replace("application", "job");
        let target = format!("/mapOutput?job={job}&reduce={reducer}&map={maps}");
        let signature = hash(key, &format!("{}{target}", self.port));
        let mut socket = TcpStream::connect(("127.0.0.1", self.port)).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        let headers = format!("UrlHash: {signature}\r\nname: mapreduce\r\nversion: 1.0.0");
        socket.write_all(format!("GET {target} HTTP/1.1\r\n{headers}\r\n\r\n").as_bytes()).unwrap();
        let mut head = Vec::new();
        socket.read_to_end(&mut head).unwrap();
        let body = head.split_off(head.windows(4).position(|it| it == b"\r\n\r\n").unwrap() + 4);
        let head = String::from_utf8(head).unwrap();
        assert!(head.contains(&format!("Content-Length: {}\r\n", body.len())), "{head}");
        match head[9..12].parse().unwrap() {
            200 => assert!(head.contains(&format!("ReplyHash: {}\r\n", hash(key, &signature)))),
            status => return Err(status),
        }
        Ok(body)
    }
}

/// Writes what a map would, with a part for each reducer, and returns its folder.
fn write_map(cluster: &Cluster, name: &str, parts: &[&[u8]]) -> String {
    let (folder, mut index, mut start) = (cluster.path(name), Vec::new(), 0);
    for bytes in parts.iter().map(|it| it.len() as u64) {
        // The second is the size before compression.
        index.extend([start, 2 * bytes, bytes].map(u64::to_be_bytes).concat());
        start += bytes;
    }
    fs::create_dir(&folder).unwrap();
    fs::write(folder.join("file.out"), parts.concat()).unwrap();
    fs::write(folder.join("file.out.index"), index).unwrap();
    folder.display().to_string()
}

#[test]
fn the_shuffle_serves_each_reducer_its_parts_across_a_restart_and_until_the_job_ends() {
    let mut cluster = Cluster::with_yarn("");
    let large = noise(1, 4 << 20);
    let first = write_map(&cluster, "m_0", &[b"abc", &large]);
    let second = write_map(&cluster, "m_1", &[b"", b"de"]);
    let mut job = Job::run(&cluster, "key", &format!("cp -r {first} {second} ."));
    // Before each part are its map, its two sizes and its reducer.
    let small = b"\x03m_0\x03\x06\0abc\x03m_1\0\0\0";
    assert_eq!(job.fetch("key", 0, "m_0,m_1"), Ok(small.into()));
    let both = [b"\x03m_1\x02\x04\x01de\x03m_0\x8d\x40\0\0\x8d\x80\0\0\x01", &large[..]].concat();
    assert!(job.fetch("key", 1, "m_1,m_0").unwrap() == both);
    assert_eq!([job.fetch("key", 2, "m_0"), job.fetch("key", 0, "m_0,m_2")], [Err(500), Err(500)]);

    cluster.node("a").end(Signal::SIGKILL);
    cluster.add_node("a", &["--yarn-listen=127.0.0.1:0", "--resources=cpu:4;memory:64GiB"]);
    job.port = text(&cluster.admin.get("/v1/nodes/a")["labels"]["yarn.port"]).parse().unwrap();
    assert_eq!(job.fetch("key", 0, "m_0,m_1"), Ok(small.into()));

    stdout(cluster.creel(&["kill", &job.master.app.to_string()]));
    until("its key is forgotten", || job.fetch("key", 0, "m_0") == Err(401));
}

#[test]
fn the_shuffle_serves_only_a_jobs_own_files_and_only_for_its_own_key() {
    let cluster = Cluster::with_yarn("");
    let map = write_map(&cluster, "m_0", &[b"hers"]);
    let hers = Job::run(&cluster, "her key", &format!("cp -r {map} ."));
    let her_map = cluster.path(&format!("a/apps/{}/shared/output/m_0", hers.master.app));
    assert!(her_map.is_dir());
    let links = format!(
        "ln -s {0} m_1 && cp -r {map} m_2 && cp -r {map} m_3 && ln -sf {0}/file.out m_2",
        her_map.display()
    );
    let his = Job::run(&cluster, "his key", &links);
    assert!(hers.fetch("her key", 0, "m_0").is_ok() && his.fetch("his key", 0, "m_3").is_ok());

    for key in ["wrong", "his key", ""] {
        assert_eq!(hers.fetch(key, 0, "m_0"), Err(401));
    }
    for map in ["m_0", "m_1", "m_2"] {
        assert_eq!(his.fetch("his key", 0, map), Err(500), "{map}");
    }
    let climbing = format!("../../../{}/shared/output/m_0", hers.master.app);
    assert_eq!(his.fetch("his key", 0, &climbing), Err(400));
}

#[test]
fn an_application_that_needs_a_service_that_no_node_has_fails_at_once_and_says_why() {
    let cluster = Cluster::with_yarn("");
    let mut master = YarnMaster::unmanaged(&cluster, Default::default());
    let (grant, app) = (grant_on(&mut master, "a"), master.app.to_string());
    let started = master.start(&grant, needing("spark_shuffle", b"", "true"));
    assert_throws(started, "InvalidAuxServiceException", "spark_shuffle");

    let cause = "it needs the auxiliary service \"spark_shuffle\", which no node runs";
    assert_eq!(cluster.admin.get(&format!("/v1/apps/{app}"))["state"], "failed");
    let report = Rpc::client(&cluster.admin).report(&master.app.into());
    for told in [report.diagnostics, stdout(cluster.creel(&["why", &app]))] {
        assert!(told.contains(cause), "{told}");
    }
    cluster.ended(&app);
    cluster.assert_consistent();
}

#[test]
fn an_operators_service_runs_as_long_as_its_node_and_is_started_again() {
    let mut cluster = Cluster::with_yarn("");
    let note = "echo $$ $CREEL_APPS_DIR >note.new; mv note.new note; exec sleep 600";
    cluster.write_script("service", note);
    cluster.add_node("c", &["--yarn-listen=127.0.0.3:0", "--aux-service=mine=./service"]);
    let after = |last: &str| {
        until_some("the service starts", || {
            let note = cluster.read("note");
            let (pid, apps) = note.trim().split_once(' ').filter(|it| it.0 != last)?;
            Some((pid.to_owned(), apps.to_owned()))
        })
    };
    let (first, apps) = after("");

    // That one node lacks it is no reason to fail the application.
    let mut master = YarnMaster::unmanaged(&cluster, Default::default());
    let [on_a, on_c] = ["a", "c"].map(|node| grant_on(&mut master, node));
    let launch = needing("mine", b"for the service", "true");
    assert_throws(master.start(&on_a, launch.clone()), "InvalidAuxServiceException", "mine");
    assert_eq!(master.run(&on_c, launch).exit_status, 0);
    assert_eq!(cluster.read(&format!("{apps}/{}/services/mine", master.app)), "for the service");

    signal(&first, Signal::SIGKILL);
    let (second, _) = after(&first);
    assert!(cluster.read("c.log").contains("the auxiliary service mine has ended"));
    assert!(is_alive(&second));
    cluster.node("c").end(Signal::SIGKILL);
    until("it ends with its node", || !is_alive(&second));
}
