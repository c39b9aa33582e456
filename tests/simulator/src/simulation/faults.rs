//! What goes wrong, or is changed by an operator, and how it is put right again.

use std::rc::Rc;

use creel_common::labels::LabelChanges;
use creel_common::node::NodeDescription;
use creel_common::time::Span;
use creel_scheduler::{Writer, input};
use fastrand::Rng;
use serde_json::json;

use super::Simulation;
use crate::cluster::{BATCH, RACKS, describe_node, node_labels, random_settings};
use crate::network::Body;
use crate::resource_manager::ResourceManager;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Fault {
    RmCrash,
    NmCrash,
    AmCrash,
    Reboot,
    CutOff,
    StopWhenCutOff,
    Unhealthy,
    Drain,
    Release,
    NodeLabels,
    OperatorLabels,
    Rack,
    Partition,
    Reload,
    Backup,
    Restore,
}

/// Each run has only some kinds, so that the frequent do not hide what the rare would show.
pub fn choose(random: &mut Rng) -> Vec<Fault> {
    use Fault::*;
    let mut faults = vec![RmCrash, RmCrash, NmCrash, NmCrash, AmCrash, Reboot, CutOff];
    faults.extend([StopWhenCutOff, Unhealthy, Drain, Release]);
    faults.extend([NodeLabels, OperatorLabels, Rack, Partition, Reload]);
    faults.retain(|_| random.u8(..3) > 0);
    // Less can be demanded of a run with a restore, so most have none.
    if random.u8(..3) == 0 {
        faults.extend([Backup, Backup, Restore]);
    }
    faults
}

impl Simulation {
    /// An operator's command, which is lost if no resource manager runs.
    pub(super) fn operate(&mut self, command: impl FnOnce(&mut Writer<'_>)) {
        if let Some(manager) = &mut self.manager {
            manager.tell(self.network.now, command);
        }
    }

    fn reload(&mut self) {
        if let Some(manager) = &mut self.manager {
            manager.reload(self.settings.clone(), self.network.now);
        }
    }

    /// Restarts what has crashed. What lasts longer is repaired less often.
    pub(super) fn repair(&mut self, index: usize) {
        if self.manager.is_none() {
            self.trace("the RM starts");
            let (settings, now) = (self.settings.clone(), self.network.now);
            // On so few nodes, only a very low limit leaves any search to an errand.
            let longest_search = [1, 4, 2048, 2048][self.random.usize(..4)];
            self.manager =
                Some(ResourceManager::start(&mut self.database, settings, longest_search, now));
            self.commit(true);
        }
        let node = &mut self.nodes[index];
        node.start_manager();
        if !self.is_faulty || self.random.u8(..5) == 0 {
            node.is_cut_off = false;
            node.describe(describe_node(index));
            let name = node.name().clone();
            // A node that has yet to join is not found.
            self.operate(|scheduler| {
                drop(scheduler.apply(input::Undrain { node: name.clone() }));
                drop(
                    scheduler
                        .apply(input::LabelNode { node: name, labels: LabelChanges::default() }),
                );
            });
        }
    }

    pub(super) fn inject_fault(&mut self, node: usize, master: usize) {
        let Some(fault) = self.random.choice(&self.faults).copied().filter(|_| self.is_faulty)
        else {
            return;
        };
        self.trace((fault, node, master));
        let (node, now) = (&mut self.nodes[node], self.network.now);
        let (name, description) = (node.name().clone(), node.description.clone());
        let what = match fault {
            Fault::RmCrash => {
                if self.random.bool() {
                    self.commit(false);
                }
                self.manager = None;
                "RM crash"
            }
            Fault::NmCrash => {
                node.crash_manager();
                "NM crash"
            }
            Fault::AmCrash => {
                self.masters[master].crash();
                "AM crash"
            }
            Fault::Reboot => {
                node.reboot(&mut self.random);
                "reboot"
            }
            Fault::CutOff => {
                node.is_cut_off = true;
                "cut off"
            }
            Fault::StopWhenCutOff if node.is_cut_off => {
                node.stop_when_cut_off(&mut self.checker);
                "stopped when cut off"
            }
            Fault::StopWhenCutOff => return,
            Fault::Unhealthy => {
                let health_problem = Some("its disk is full".to_owned());
                node.describe(NodeDescription { health_problem, ..description });
                "unhealthy"
            }
            Fault::Drain => {
                let deadline =
                    self.random.bool().then(|| now + Span::from_millis(self.random.u64(..2000)));
                self.operate(|scheduler| {
                    drop(scheduler.apply(input::Drain { node: name, deadline }))
                });
                "drain"
            }
            Fault::Release => {
                self.masters[master].protocol.release_one(&mut self.random);
                "release"
            }
            Fault::NodeLabels => {
                let labels = node_labels(self.random.bool().then_some("ssd"));
                node.describe(NodeDescription { labels, ..description });
                "node's labels"
            }
            Fault::OperatorLabels => {
                let labels = json!({"ssd": self.random.bool().then_some("true")});
                let labels = LabelChanges::from_value(&labels).unwrap();
                self.operate(|scheduler| {
                    drop(scheduler.apply(input::LabelNode { node: name, labels }))
                });
                "operator's labels"
            }
            Fault::Rack => {
                let rack = self.random.choice(RACKS).unwrap().parse().unwrap();
                node.describe(NodeDescription { rack, ..description });
                "rack move"
            }
            Fault::Partition => {
                let partition = self.random.choice([BATCH, "default"]).unwrap().parse().unwrap();
                self.operate(|scheduler| {
                    drop(scheduler.apply(input::MoveNodes { moves: vec![(name, partition)] }))
                });
                "partition move"
            }
            Fault::Reload => {
                self.settings = Rc::new(random_settings(&mut self.random));
                self.reload();
                "reload"
            }
            // One from before the nodes have reported after a restore lacks what they were to bring.
            Fault::Backup if self.manager.is_some() && !self.database.awaits_nodes() => {
                self.backup = Some(self.database.backup(now));
                self.checker.on_backup();
                "backup"
            }
            Fault::Backup => return,
            Fault::Restore => {
                let Some(backup) = &self.backup else { return };
                self.database = backup.clone();
                self.manager = None;
                self.checker.on_restore();
                // It takes at least a second, and no connection to the old process outlasts it.
                self.network.now = now + Span::from_secs(1);
                self.network.packets.retain(|packet| matches!(packet.body, Body::Reply(_)));
                "restore"
            }
        };
        self.checker.count(what);
    }
}
