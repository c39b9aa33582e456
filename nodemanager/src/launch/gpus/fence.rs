//! Which device files are a granted GPU's, and its number once the other GPUs are hidden.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use creel_common::labels::Labels;
use creel_common::node::NodeDescription;
use creel_common::resources::{Member, Offer, Resource};
use creel_common::wire::AssignedGpu;

use super::indices;
use crate::hardware::{DeviceFiles, Driver, GpuDevice};

const LABEL: &str = "device_files";

/// A container's GPUs, as it finds them in a sandbox.
pub struct Fenced {
    /// With the `index` that their runtime gives them there.
    pub gpus: Vec<AssignedGpu>,
    pub device_files: Vec<PathBuf>,
    pub has_nvidia: bool,
}

/// One GPU's. Both are empty for a GPU that this machine does not have.
struct Parts<'a> {
    devices: Vec<&'a GpuDevice>,
    files: Vec<PathBuf>,
}

pub fn fence(machine: &DeviceFiles, granted: &[AssignedGpu], offer: &Offer) -> Result<Fenced> {
    let parts = granted.iter().map(|gpu| parts_of(gpu, machine, offer));
    let parts = parts.collect::<Result<Vec<_>>>()?;
    let is_granted = |device: &&GpuDevice| parts.iter().any(|it| it.devices.contains(device));
    let visible = Vec::from_iter(machine.devices.iter().filter(is_granted));
    visible.iter().for_each(|device| machine.create_missing(device));

    let (mut gpus, mut files, mut of_unknown_driver) = (granted.to_vec(), BTreeSet::new(), 0..);
    for (gpu, parts) in gpus.iter_mut().zip(&parts).filter(|(_, it)| !it.files.is_empty()) {
        if let Some(file) = parts.files.iter().find(|file| !machine.has(file)) {
            bail!("GPU {} needs {}, which this node lacks", gpu.name, file.display());
        }
        files.extend(parts.files.iter().cloned());
        let number = |device: &&GpuDevice| {
            let peers = visible.iter().filter(|it| it.driver == device.driver);
            peers.take_while(|it| *it != device).count()
        };
        let mut numbers = Vec::from_iter(parts.devices.iter().map(number));
        if numbers.is_empty() {
            numbers.extend(of_unknown_driver.next());
        }
        let index = Vec::from_iter(numbers.iter().map(ToString::to_string)).join(",");
        gpu.labels = gpu.labels.overlaid(&Labels::new([("index", index)])?);
    }
    let drivers = BTreeSet::from_iter(visible.iter().map(|device| device.driver));
    files.extend(drivers.iter().flat_map(|driver| machine.shared_by(*driver)));
    let has_nvidia = drivers.contains(&Driver::Nvidia);
    Ok(Fenced { gpus, device_files: Vec::from_iter(files), has_nvidia })
}

/// Those that any GPU's label names. A sandbox does not know them for a GPU's by their names.
pub fn labelled_files(offer: &Offer) -> Vec<PathBuf> {
    let lists = offered(offer).iter().filter_map(|member| member.labels.named(LABEL));
    let files = lists.chain(of_all(offer, LABEL)).flat_map(listed);
    files.filter(|file| file.starts_with("/dev/")).flat_map(std::fs::canonicalize).collect()
}

/// Leaves out of a node's offer the GPUs that it cannot fence, so that requests go elsewhere or wait.
/// It also logs what a container would get with each of the others.
pub fn offer_only_fenced(node: &mut NodeDescription) {
    let machine = DeviceFiles::read(Path::new("/"), &node.topology);
    let (offer, mut kept) = (&node.offer, Vec::new());
    for (at, Member { name, labels }) in offered(offer).iter().enumerate() {
        let [bus_id, uuid] = ["bus_id", "uuid"].map(|key| labels.named(key).map(str::to_owned));
        let gpu = AssignedGpu { name: name.clone(), bus_id, uuid, labels: labels.clone() };
        let is_declared = declared(&gpu, offer).is_some();
        match parts_of(&gpu, &machine, offer) {
            // Its label is what hides those of its files that are there, and the rest may yet appear.
            Err(error) if is_declared => {
                tracing::warn!("{error:#}. Until then, launches that get it will fail")
            }
            Err(error) => {
                tracing::warn!("{error:#}. Until then, it is not offered");
                continue;
            }
            Ok(Parts { files, .. }) if !files.is_empty() => {
                let files = Vec::from_iter(files.iter().map(|file| file.to_string_lossy()));
                tracing::info!("GPU {name} is {}", files.join(", "));
            }
            Ok(_) if is_declared => {}
            Ok(_) => tracing::warn!(
                "GPU {name} has no device file here, so a container that is granted it gets none; if it is real, load its driver or give it the label {LABEL}"
            ),
        }
        // Its number may have come from its position.
        let index = (kept.len() < at).then(|| ("index", indices([&gpu], offer)));
        let labels = labels.overlaid(&Labels::new(index).unwrap_or_default());
        kept.push(Member { name: name.clone(), labels });
    }
    node.offer.sets.entry(Resource::Gpu).and_modify(|members| *members = kept);
}

fn parts_of<'a>(gpu: &AssignedGpu, machine: &'a DeviceFiles, offer: &Offer) -> Result<Parts<'a>> {
    let name = &gpu.name;
    let Some(list) = declared(gpu, offer) else {
        let devices = devices_of(gpu, machine, offer).map_err(|why| {
            anyhow!(
                "this node cannot tell which device files are GPU {name}'s, since {why}; list them in its label {LABEL}"
            )
        })?;
        let files = devices.iter().flat_map(|it| [&it.file].into_iter().chain(&it.drm_files));
        return Ok(Parts { files: files.cloned().collect(), devices });
    };
    let resolve = |file: &str| {
        // NVIDIA's may not have been created yet.
        let is_known = machine.devices.iter().any(|it| it.file == Path::new(file));
        let real = if is_known { Some(file.into()) } else { machine.resolve(Path::new(file)) };
        let real: PathBuf = real.with_context(|| format!("there is no {file}"))?;
        ensure!(file.starts_with("/dev/") && real.starts_with("/dev"), "{file} is not in /dev");
        Ok(real)
    };
    let files = listed(list).map(resolve).collect::<Result<Vec<_>>>();
    let files = files.with_context(|| format!("mend the label {LABEL} of GPU {name}"))?;
    let devices = machine.devices.iter().filter(|device| files.contains(&device.file)).collect();
    Ok(Parts { devices, files })
}

/// The devices that the variables of a container would choose, if it had no sandbox.
fn devices_of<'a>(
    gpu: &AssignedGpu,
    machine: &'a DeviceFiles,
    offer: &Offer,
) -> Result<Vec<&'a GpuDevice>, &'static str> {
    let matching = |is_it: &dyn Fn(&GpuDevice) -> bool| {
        Vec::from_iter(machine.devices.iter().filter(|it| is_it(it)))
    };
    let vendor = gpu.labels.named("vendor").or_else(|| of_all(offer, "vendor"));
    let driver = match vendor.map(str::to_ascii_lowercase).as_deref() {
        Some("nvidia") => Some(Driver::Nvidia),
        Some("amd") => Some(Driver::Amd),
        Some(_) => Some(Driver::Drm),
        None => machine.devices.iter().map(|device| device.driver).min(),
    };
    let peers = matching(&|device| Some(device.driver) == driver);
    let is_same = |a: &Option<String>, b: &str| {
        // NVIDIA's tools write a bus ID with a longer domain, and in capitals.
        let bare = |id: &str| id.trim_start_matches("GPU-").trim_start_matches('0').to_lowercase();
        a.as_deref().is_some_and(|a| bare(a) == bare(b))
    };
    const MIG: &str = "MIG instances are not discovered";
    let devices = match (&gpu.uuid, &gpu.bus_id) {
        (Some(uuid), _) if uuid.starts_with("MIG-") && !peers.is_empty() => return Err(MIG),
        (_, Some(bus_id)) if peers.iter().all(|it| it.bus_id.is_some()) => {
            matching(&|device| is_same(&device.bus_id, bus_id))
        }
        (Some(uuid), _) if peers.iter().any(|it| it.uuid.is_some()) => {
            let card = peers.iter().find(|device| is_same(&device.uuid, uuid));
            let card = card.ok_or("no card has its UUID")?;
            matching(&|it| it == *card || it.bus_id.is_some() && it.bus_id == card.bus_id)
        }
        // One of them may be the processor's own, and their runtime's order is not known.
        _ if driver == Some(Driver::Drm) && peers.len() > offered(offer).len() => {
            return Err("/dev/dri has more cards than the node offers");
        }
        _ => {
            let numbers = indices([gpu], offer);
            let nth = |number: &str| peers.get(number.trim().parse::<usize>().ok()?).copied();
            numbers.split(',').filter_map(nth).collect()
        }
    };
    if devices.iter().any(|device| device.is_in_mig_mode) { Err(MIG) } else { Ok(devices) }
}

/// Only the node's own word counts, and never an order's.
fn declared<'a>(gpu: &AssignedGpu, offer: &'a Offer) -> Option<&'a str> {
    let member = offered(offer).iter().find(|member| member.name == gpu.name);
    member.and_then(|it| it.labels.named(LABEL)).or_else(|| of_all(offer, LABEL))
}

fn listed(list: &str) -> impl Iterator<Item = &str> {
    list.split([',', ' ']).filter(|file| !["", "none"].contains(file))
}

fn offered(offer: &Offer) -> &[Member] {
    offer.sets.get(&Resource::Gpu).map_or(&[], Vec::as_slice)
}

fn of_all<'a>(offer: &'a Offer, key: &str) -> Option<&'a str> {
    offer.labels.get(&Resource::Gpu)?.named(key)
}
