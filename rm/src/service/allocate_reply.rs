//! Writes the reply to an allocate call, which is an [`AllocateReply`] in JSON.
//!
//! Grants, starts and completions are nearly all of it. Making a value of each, only to write that
//! out, took an eighth of a busy resource manager's time, so those three go straight to text.

use std::hint::black_box;
use std::sync::Arc;

use creel_common::node::Exit;
use creel_common::resource_request::Terms;
use creel_common::wire::{AllocateReply, Assigned};
use creel_scheduler::{AppEvent, ContainerEvent, EventKind};
use serde::Serialize;

use super::present;
use crate::engine::mailboxes::Delivery;

const BYTES_PER_EVENT: usize = 288;

/// Adds `,"name":value` for each.
macro_rules! fields {
    ($json:expr, $($name:ident: $value:expr),+ $(,)?) => {{$(
        $json.extend_from_slice(concat!(",\"", stringify!($name), "\":").as_bytes());
        write($json, &$value);
    )+}};
}

fn write(json: &mut Vec<u8>, value: &impl Serialize) {
    serde_json::to_writer(json, value).expect("the API's types have only string keys");
}

/// A reply whose cursor and three long lists have been written.
pub struct PartlyWritten {
    json: Vec<u8>,
    /// It has none of those.
    pub rest: AllocateReply,
}

impl PartlyWritten {
    pub fn of(delivery: Delivery<'_>) -> Self {
        let mut json = Vec::with_capacity((delivery.events.len() + 1) * BYTES_PER_EVENT);
        let events = delivery.events.clone().filter_map(AppEvent::of_container);
        let shown = || events.clone().filter(|event| !event.is_hidden);
        // Another thread used these nodes last. In a loop of nothing but reads, the waits for them overlap.
        for ContainerEvent { node, .. } in shown() {
            let names = [node.name.as_str(), node.address.as_str()].map(str::len);
            black_box((names, node.labels.is_empty(), Assigned::is_nothing(None, &node.offer)));
        }
        let mut alike = LastGrant::default();
        json.extend_from_slice(b"{\"cursor\":");
        write(&mut json, &delivery.cursor);
        json.extend_from_slice(b",\"allocated\":[");
        shown().for_each(|event| write_grant(&mut json, event, &mut alike));
        json.extend_from_slice(b"],\"started\":[");
        shown().for_each(|event| write_start(&mut json, event));
        json.extend_from_slice(b"],\"completed\":[");
        shown().for_each(|event| write_completion(&mut json, event));
        json.push(b']');
        Self { json, rest: present::delivery(delivery) }
    }

    pub fn finish(mut self) -> Vec<u8> {
        let AllocateReply {
            cursor: _,
            allocated: _,
            started: _,
            completed: _,
            preempt,
            updated_nodes,
            warnings,
            outstanding,
            headroom,
        } = self.rest;
        fields!(&mut self.json, preempt: preempt, updated_nodes: updated_nodes);
        fields!(&mut self.json, warnings: warnings, outstanding: outstanding, headroom: headroom);
        self.json.push(b'}');
        self.json
    }
}

/// Opens an item of a list, with the fields that all three have.
fn begin(json: &mut Vec<u8>, event: &ContainerEvent) {
    let is_first = json.last() == Some(&b'[');
    json.extend_from_slice(&b",{\"event\":"[usize::from(is_first)..]);
    write(json, &event.number);
    json.extend_from_slice(b",\"id\":\"");
    event.container.write_to(json);
    json.push(b'"');
    fields!(json, request_id: event.request_id, index: event.index, node: event.node.name);
}

/// The text of what plain grants on the same terms have in common.
#[derive(Default)]
struct LastGrant<'a> {
    terms: Option<&'a Arc<Terms>>,
    resources: Vec<u8>,
    assigned: Vec<u8>,
}

fn write_grant<'a>(json: &mut Vec<u8>, event: &'a ContainerEvent, last: &mut LastGrant<'a>) {
    let (EventKind::Granted { locality, terms, assignment }, node) = (&event.kind, &event.node)
    else {
        return;
    };
    begin(json, event);
    fields!(json, address: node.address, rack: node.rack, locality: locality);
    let is_plain = Assigned::is_nothing(assignment.as_deref(), &node.offer);
    if !is_plain || last.terms.is_none_or(|known| !Arc::ptr_eq(known, terms)) {
        let assigned = Assigned::new(assignment.as_deref(), &terms.resources, &node.offer);
        [&mut last.resources, &mut last.assigned].into_iter().for_each(Vec::clear);
        fields!(&mut last.resources, resources: terms.resources);
        fields!(&mut last.assigned, assigned: assigned);
        last.terms = is_plain.then_some(terms);
    }
    json.extend_from_slice(&last.resources);
    fields!(json, labels: node.labels);
    json.extend_from_slice(&last.assigned);
    json.push(b'}');
}

fn write_start(json: &mut Vec<u8>, event: &ContainerEvent) {
    let EventKind::Started(discovery) = &event.kind else { return };
    begin(json, event);
    fields!(json, discovery: discovery);
    json.push(b'}');
}

fn write_completion(json: &mut Vec<u8>, event: &ContainerEvent) {
    let EventKind::Completed(Exit { reason, exit_code, diagnostics, usage }) = &event.kind else {
        return;
    };
    begin(json, event);
    fields!(json, reason: reason, exit_code: exit_code, diagnostics: diagnostics);
    usage.iter().for_each(|usage| fields!(json, usage: usage));
    json.push(b'}');
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use creel_common::lifecycle::CompletionReason;
    use creel_common::resource_request::LocalityLevel;
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn it_is_just_what_the_apis_own_type_reads_and_writes() {
        let node = json!({"name": "a", "address": "::1", "port": 1, "labels": {"zone": "\"é\""}, "offer": {}});
        let (node, terms) =
            (Arc::new(serde_json::from_value(node).unwrap()), Arc::<Terms>::default());
        let granted = |assignment: Value| EventKind::Granted {
            locality: LocalityLevel::Any,
            terms: terms.clone(),
            assignment: serde_json::from_value(assignment).unwrap(),
        };
        let exit = Exit::new(CompletionReason::Exited, "two\nlines");
        let kinds = [
            granted(Value::Null),
            EventKind::Completed(Exit { usage: Some(Box::default()), ..exit.clone() }),
            granted(json!({"cpus": [3]})),
            EventKind::Started([("a".to_owned(), "b".to_owned())].into()),
            granted(Value::Null),
            EventKind::Completed(exit),
            granted(Value::Null),
        ];
        let events = VecDeque::from_iter(kinds.into_iter().zip(1..).map(|(kind, number)| {
            AppEvent::Container(ContainerEvent {
                number,
                container: "container_e01_5_0001_01_000002".parse().unwrap(),
                request_id: "x".parse().unwrap(),
                index: 0,
                node: Arc::clone(&node),
                kind,
                is_hidden: number == 7,
            })
        }));
        let delivery = Delivery { events: events.iter(), cursor: 7, outstanding: 1 };
        let text = PartlyWritten::of(delivery).finish();
        let reply: AllocateReply = serde_json::from_slice(&text).unwrap();
        assert_eq!(serde_json::to_string(&reply).unwrap(), String::from_utf8(text).unwrap());
        let cpus =
            Vec::from_iter(reply.allocated.iter().map(|it| (it.event, it.assigned.cpus.len())));
        assert_eq!(cpus, [(1, 0), (3, 1), (5, 0)]);
        assert_eq!((reply.started.len(), reply.completed.len(), reply.cursor), (1, 2, 7));
    }
}
