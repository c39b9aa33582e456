//! Which GPUs a container can open. Their device files are stand-ins, in a `/dev` that only the node has.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use serde_json::{Value, json};

use crate::harness::{Cluster, Daemon, Master, can_sandbox, stdout, text};
use crate::isolation::say_not_shown;
use crate::sandbox::{master_of, shell};

/// Each stand-in is `/dev/zero` under another name. The real drivers' records are covered too.
const OWN_DEVICES: &str = r#"set -e
mount -t tmpfs -o mode=755 tmpfs /dev
for real in /proc/driver/nvidia /sys/class/kfd /sys/class/drm; do
    if [ -d $real ]; then mount -t tmpfs tmpfs $real; fi
done
mknod -m 666 /dev/null c 1 3
mknod -m 666 /dev/urandom c 1 9
mkdir /dev/shm /dev/dri /dev/accel
for name in $0; do mknod -m 666 /dev/$name c 1 5; done
chmod -f 600 /dev/dri/render* || true
exec "$@""#;

/// Prints the stand-ins that it can open, and what it is told of them.
pub const SURVEY: &str = r#"cd /dev
for file in nvidia* kfd dri/* accel/* npu*; do true 2>/dev/null <$file && printf '%s ' $file; done
echo "@container.gpus@ [$CUDA_VISIBLE_DEVICES]""#;

/// A node that finds the programs and libraries in the cluster's folder `driver`.
pub fn start_node(cluster: &mut Cluster, devices: &str, flags: &[&str]) {
    fs::set_permissions(cluster.path(""), PermissionsExt::from_mode(0o755)).unwrap();
    let (node, mut wrapper) = (cluster.node_command("a", "a"), Command::new("unshare"));
    wrapper.args(["--mount", "--propagation=private", "sh", "-c", OWN_DEVICES, devices]);
    wrapper.arg(node.get_program()).args(node.get_args()).args(flags);
    for variable in ["PATH", "LD_LIBRARY_PATH"] {
        let inherited = std::env::var(variable).unwrap_or_default();
        wrapper.env(variable, format!("{}:{inherited}", cluster.path("driver").display()));
    }
    let node = Daemon::try_start(wrapper.current_dir(cluster.path("")), cluster.path("a.log"));
    cluster.nodes.insert("a".to_owned(), node.unwrap());
}

/// Builds the stand-in for NVML in the folder `driver`.
pub fn install_nvml(cluster: &Cluster) {
    fs::create_dir(cluster.path("driver")).unwrap();
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/integration/fake_nvml.c");
    let mut compile = Command::new("cc");
    compile.args(["-shared", "-fPIC", source, "-o"]).arg(cluster.path("driver/libnvidia-ml.so.1"));
    stdout(compile.output().unwrap());
}

fn cluster() -> Option<Cluster> {
    if !can_sandbox() {
        say_not_shown("the fence around GPUs, which needs root and namespaces");
        return None;
    }
    Some(Cluster::start(""))
}

/// What [`SURVEY`] prints, or else why it did not run.
fn survey(master: &mut Master, gpus: u32, constraint: &str, env: Value) -> String {
    let mut launch = shell(SURVEY);
    launch["env"] = env;
    let ask = json!({"resources": {"gpu": gpus}, "constraint": constraint, "launch": launch});
    let ended = master.run_ask(ask);
    match text(&ended["reason"]) {
        "exited" => master.api.logs(&ended, "").trim().to_owned(),
        reason => format!("{reason}: {}", text(&ended["diagnostics"])),
    }
}

#[test]
fn a_container_opens_only_its_own_nvidia_gpus_whatever_it_sets() {
    let Some(mut cluster) = cluster() else { return };
    install_nvml(&cluster);
    cluster.write_script(
        "driver/nvidia-modprobe",
        "[ \"$*\" = '-u -c 0' ] && [ -e /dev/accel ] && mknod /dev/nvidia-uvm c 1 5",
    );
    start_node(&mut cluster, "nvidia0 nvidia1 nvidia2 nvidia3 nvidiactl nvidia-nvswitch0", &[]);
    let mut master = master_of(&cluster, "alice");
    let mut run = |gpus, constraint, env| survey(&mut master, gpus, constraint, env);

    // One after another, so that a warm supervisor would pass on what it had.
    let all = json!({"CUDA_VISIBLE_DEVICES": "0,1,2,3", "NVIDIA_VISIBLE_DEVICES": "all"});
    assert_eq!(run(1, "gpu.index == 3", all.clone()), "nvidia-uvm nvidia0 nvidiactl 0 [GPU-a3]");
    assert_eq!(run(1, "gpu.index == 0", all.clone()), "nvidia-uvm nvidia1 nvidiactl 0 [GPU-a0]");
    assert_eq!(run(0, "", all), "[]");
    assert_eq!(
        run(2, "gpu.index >= 2", json!({"CUDA_VISIBLE_DEVICES": "@container.gpus@"})),
        "nvidia-uvm nvidia0 nvidia3 nvidiactl 0,1 [0,1]"
    );

    let mut launch = shell("test -c /mnt/null && ! head -c 1 /mnt/nvidia1 && ! mknod own c 1 5");
    launch["mounts"] = json!(["/dev:/mnt"]);
    let ended = master.run(launch);
    assert_eq!(ended["exit_code"], 0, "{ended}");
}

#[test]
fn gpus_that_are_declared_by_hand_are_fenced_by_number_or_by_their_label() {
    let Some(mut cluster) = cluster() else { return };
    let info = "gpu: {0: {n: 0}, 1: {n: 1}, 2: {n: 2}, mig: {n: 3, uuid: MIG-1},
        left: {n: 4, device_files: '/dev/accel/accel1,/dev/npu1'}, right: {n: 5, device_files: /dev/accel/accel0},
        folder: {n: 6, device_files: /dev/dri}}";
    start_node(
        &mut cluster,
        "nvidia0 nvidia1 nvidiactl nvidia-uvm accel/accel0 accel/accel1 accel/control npu1",
        &["--resources=gpu:{0,1,2,mig,left,right,folder}", "--resources-info", info],
    );
    let mut master = master_of(&cluster, "alice");
    let mut run = |n: u32| survey(&mut master, 1, &format!("gpu.n == {n}"), json!({}));
    assert_eq!(run(1), "nvidia-uvm nvidia1 nvidiactl accel/control 0 [0]");
    assert_eq!(run(2), "accel/control 2 [2]");
    assert_eq!(run(4), "accel/accel1 accel/control npu1 0 [0]");
    assert!(run(6).ends_with("/dev/dri: it is not a character device"));
    master.ask(json!({"id": "mig", "resources": {"gpu": 1}, "constraint": "gpu.n == 3"}));
    let requests = master.api.get(&format!("/v1/apps/{}/requests", master.id));
    let waiting = requests["items"].as_array().unwrap().iter().find(|it| it["id"] == "mig");
    assert_eq!(waiting.unwrap()["reason"], "constraint", "{requests}");

    let unknown = "cannot tell which device files are GPU mig's";
    let log = cluster.read("a.log");
    for said in ["GPU 1 is /dev/nvidia1", "GPU 2 has no device file here", unknown] {
        assert!(log.contains(said), "{said}: {log}");
    }
}

#[test]
fn an_amd_gpu_is_renumbered_in_a_sandbox_and_only_there() {
    for (flags, expected) in
        [(&[][..], "kfd dri/renderD129 0 []\n0 0"), (&["--no-sandbox"], "kfd 1 []\n1 0")]
    {
        let Some(mut cluster) = cluster() else { return };
        let offer =
            ["--resources=gpu:{a,b}", "--resources-info=gpu: {*: {vendor: amd}, b: {n: 1}}"];
        start_node(&mut cluster, "kfd dri/renderD128 dri/renderD129", &[&offer, flags].concat());
        let mut master = master_of(&cluster, "alice");
        let launch = shell(&format!("{SURVEY}; echo $ROCR_VISIBLE_DEVICES $HIP_VISIBLE_DEVICES"));
        let ended = master
            .run_ask(json!({"resources": {"gpu": 1}, "constraint": "gpu.n", "launch": launch}));
        assert_eq!(master.api.logs(&ended, "").trim(), expected, "{ended}");
    }
}
