//! Real machines' topologies, and a published example, from the folder that `make test-data` names.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::PathBuf;

use creel_common::topology::number_list;
use serde_json::{Value, json};

use crate::harness::{Cluster, each, items, stdout, text};

fn named_by(variable: &str) -> PathBuf {
    std::env::var_os(variable).expect("run `make test-data`").into()
}

pub fn in_data(path: &str) -> PathBuf {
    named_by("CREEL_TEST_DATA").join(path)
}

fn cpuset<'a>(lists: impl IntoIterator<Item = &'a Value>) -> String {
    let cpus = lists.into_iter().flat_map(items).map(|cpu| cpu.as_u64().unwrap() as u32);
    number_list(&Vec::from_iter(cpus.collect::<BTreeSet<u32>>()))
}

/// A served topology, in the terms of `expected.json`.
fn figures(topology: &Value) -> Value {
    let all = |field: &str| items(&topology[field]).iter();
    let with_cpuset = |item: &Value| {
        let mut item = item.clone();
        item["cpuset"] = cpuset([&item["cpus"]]).into();
        item
    };
    let links = |kinds: &[&str]| {
        Vec::from_iter(
            all("gpu_links").filter(|link| kinds.contains(&text(&link["kind"]))).cloned(),
        )
    };
    let mut islands: Vec<BTreeSet<String>> = Vec::new();
    for link in links(&["nvlink", "xgmi", "nvswitch"]) {
        let ends = BTreeSet::from(["a", "b"].map(|end| text(&link[end]).to_owned()));
        let joined = BTreeSet::from_iter(
            islands.extract_if(.., |island| !island.is_disjoint(&ends)).flatten(),
        );
        islands.push(&joined | &ends);
    }
    islands.sort();
    let mut switched = links(&["nvswitch"]);
    switched.iter_mut().for_each(|link| link["kind"] = "nvlink".into());
    let names = |field: &str, kind: &str| {
        BTreeSet::from_iter(all(field).filter(|it| it["kind"] == kind).map(|it| text(&it["name"])))
    };
    let derived = json!({
        "packages_with_cpus": BTreeSet::from_iter(all("core_list").map(|core| core["package"].as_u64())).len(),
        "cpuset": cpuset(all("core_list").map(|core| &core["cpus"])),
        "numa_nodes": Vec::from_iter(all("numa_nodes").map(with_cpuset)),
        "cpu_kinds": Vec::from_iter(all("cpu_kinds").map(with_cpuset)),
        "direct_links": links(&["nvlink", "xgmi"]),
        "nvswitch_links": switched,
        "same_pcie_switch": Vec::from_iter(links(&["pcie_switch"]).iter().map(|link| json!([link["a"], link["b"]]))),
        "link_islands": islands,
        "network_devices": names("nics", "network"),
        "openfabrics_devices": names("nics", "openfabrics"),
        "block_devices": names("disks", "disk"),
    });
    [topology, &derived].into_iter().flat_map(|it| it.as_object().unwrap().clone()).collect()
}

/// Objects may have more fields than are expected.
fn assert_has(found: &Value, expected: &Value, path: &str) {
    match (found, expected) {
        (Value::Object(found), Value::Object(expected)) => {
            for (key, expected) in expected {
                assert_has(
                    found.get(key).unwrap_or_else(|| panic!("{path} lacks {key}")),
                    expected,
                    &format!("{path}.{key}"),
                );
            }
        }
        (Value::Array(found), Value::Array(expected)) if found.len() == expected.len() => {
            found
                .iter()
                .zip(expected)
                .for_each(|(found, expected)| assert_has(found, expected, path));
        }
        _ => assert_eq!(found, expected, "{path}"),
    }
}

#[test]
#[ignore = "run by `make test-data`"]
fn real_machines_give_their_expected_figures_and_place_their_work() {
    let expected = fs::read_to_string(in_data("topologies/expected.json")).unwrap();
    let expected: BTreeMap<String, Value> = serde_json::from_str(&expected).unwrap();
    assert!(!expected.is_empty());
    for (file, expected) in expected {
        let mut cluster = Cluster::start("");
        cluster.add_node("a", &["--topology", in_data("topologies").join(&file).to_str().unwrap()]);
        assert_has(&figures(&cluster.admin.get("/v1/nodes/a")["topology"]), &expected, &file);
        let drawn = stdout(cluster.creel(&["nodes", "a"]));
        assert!(
            items(&expected["gpus"])
                .iter()
                .all(|gpu| drawn.contains(&format!("GPU {}", text(&gpu["bus_id"]))))
        );

        let is_linked = !items(&expected["link_islands"]).is_empty();
        let mut master = cluster.master();
        let ended = master.run_ask(json!({
            "resources": {"cpu": 2, "memory": 0, "gpu": if is_linked { 2 } else { 0 }},
            "exclusive_cpus": true, "numa": "require", "gpu_link": "require", "launch": {"command": ["true"]},
        }));
        assert_eq!(ended["exit_code"], 0, "{file}: {ended}");
        let assigned = &master.allocated[0]["assigned"];
        for gpu in items(&expected["gpus"])
            .iter()
            .filter(|gpu| each(items(&assigned["gpus"]), "bus_id").contains(&text(&gpu["bus_id"])))
        {
            assert!(
                items(&assigned["numa_nodes"]).contains(&gpu["numa_nodes"][0]),
                "{file}: {assigned}"
            );
        }
    }
}

#[test]
#[ignore = "run by `make test-data`"]
fn the_example_of_mesos_3521_parses_as_it_stands() {
    let ticket = fs::read_to_string(named_by("CREEL_TEST_TICKET")).unwrap().replace("\n> ", "\n");
    let between =
        |start: &str, end: &str| ticket.split_once(start).unwrap().1.split_once(end).unwrap().0;
    let (resources, info) = (between("--resources=", "\n"), between("--resources_info=", "{code}"));
    let mut cluster = Cluster::start("");
    cluster
        .add_node("a", &[&format!("--resources={resources}"), &format!("--resources_info={info}")]);

    let mut master = cluster.master();
    let constraint = "gpus.path == /dev/nvidia1 && gpus.clocks.sm == 1392 && ports.user == www-data && cpus.frequency >= 4";
    master.ask(json!({"id": "x", "resources": {"gpus": 1, "ports": 1}, "constraint": constraint}));
    let assigned = &master.allocated[0]["assigned"];
    assert_has(
        assigned,
        &json!({"ports": [80], "gpus": [{"name": "card1", "labels": {"driver": "352.39"}}]}),
        "assigned",
    );
}
