//! Gangs: which asks form one, and whether it makes sense.

use std::collections::BTreeMap;
use std::sync::Arc;

use creel_common::ids::{AppId, RequestId};
use creel_common::launch::{GangMember, GangPart};
use creel_common::names::GangName;
use creel_common::problem::Problem;
use creel_common::resource_request::{MAX_GANG_CONTAINERS, ResourceRequest};

use crate::state::State;
use crate::state::apps::App;
use crate::state::requests::GangKey;

const MAX_GANG_ASKS: usize = 1000;

pub fn check_gang_size(containers: u64) -> Result<(), Problem> {
    Problem::check_limit(
        "count",
        containers as usize,
        MAX_GANG_CONTAINERS as usize,
        "containers in a gang",
    )
}

/// A request as its gang will have it, once the call is applied.
struct GangAsk<'a> {
    request: &'a ResourceRequest,
    outstanding: u64,
    /// Its place in the call, if it is there.
    position: Option<usize>,
}

impl State {
    /// Tells apart the gangs of one call from others of the same names, and checks each as a whole.
    pub(crate) fn form_gangs(
        &self,
        app: AppId,
        asks: &mut [ResourceRequest],
    ) -> Result<(), Problem> {
        let mut by_name: BTreeMap<GangName, Vec<usize>> = BTreeMap::new();
        for (at, ask) in asks.iter().enumerate() {
            ask.terms
                .gang
                .iter()
                .for_each(|gang| by_name.entry(gang.name.clone()).or_default().push(at));
        }
        for (name, positions) in by_name {
            // A call that repeats or changes a known member goes on with its gang.
            let known =
                positions.iter().filter_map(|at| asks[*at].terms.gang.as_ref()?.number).min();
            let number = known.or(Some(self.requests[app].last_revision() + 1));
            for at in &positions {
                if asks[*at].terms.gang.as_ref().is_some_and(|gang| gang.number == number) {
                    continue;
                }
                Arc::make_mut(&mut asks[*at].terms)
                    .gang
                    .iter_mut()
                    .for_each(|gang| gang.number = number);
            }
            check_gang(&self.gang_asks(app, &(name, number), asks, &positions))?;
        }
        Ok(())
    }

    /// In the order of the gang's members.
    fn gang_asks<'a>(
        &'a self,
        app: AppId,
        gang: &GangKey,
        asks: &'a [ResourceRequest],
        positions: &[usize],
    ) -> Vec<GangAsk<'a>> {
        let requests = &self.requests[app];
        let mut members: BTreeMap<&RequestId, (usize, GangAsk<'a>)> = BTreeMap::new();
        for entry in requests.waiting_in(gang) {
            let ask = GangAsk {
                request: &entry.request,
                outstanding: entry.outstanding(),
                position: None,
            };
            members.insert(&entry.request.id, (entry.key.0 as usize, ask));
        }
        for (at, request) in positions.iter().map(|at| (*at, &asks[*at])) {
            let (order, outstanding) = match requests.get(&request.id) {
                Some(known) => (
                    known.key.0 as usize,
                    if known.cancelled { 0 } else { request.count.saturating_sub(known.granted) },
                ),
                None => (requests.all().len() + at, request.count),
            };
            members
                .insert(&request.id, (order, GangAsk { request, outstanding, position: Some(at) }));
        }
        let mut members: Vec<_> =
            members.into_values().filter(|(_, ask)| ask.outstanding > 0).collect();
        members.sort_by_key(|(order, _)| *order);
        members.into_iter().map(|(_, ask)| ask).collect()
    }

    /// Each of an application's gangs as its tokens see it, by its first container.
    pub(crate) fn gang_parts(
        &self,
        app: &App,
        containers: impl Iterator<Item = u64>,
    ) -> BTreeMap<u64, Vec<GangPart>> {
        let gangs: BTreeMap<u64, _> = containers
            .filter_map(|number| app.gang_of(number))
            .map(|(numbers, members)| (numbers.start, members))
            .collect();
        let parts = |members: &[GangMember]| {
            let alike = members.chunk_by(|a, b| a.ports.len() == b.ports.len());
            alike
                .map(|alike| GangPart {
                    members: alike.len() as u64,
                    ports: alike[0].ports.len() as u64,
                })
                .collect()
        };
        gangs.into_iter().map(|(first, members)| (first, parts(members))).collect()
    }
}

fn check_gang(members: &[GangAsk<'_>]) -> Result<(), Problem> {
    let Some(last_asked) = members.iter().filter_map(|ask| ask.position).max() else {
        return Ok(());
    };
    let at = |position: Option<usize>| {
        move |problem: Problem| {
            problem.within(format_args!("ask[{}]", position.unwrap_or(last_asked)))
        }
    };
    Problem::check_limit("gang", members.len(), MAX_GANG_ASKS, "asks in a gang")
        .map_err(at(None))?;
    check_gang_size(members.iter().map(|ask| ask.outstanding).sum()).map_err(at(None))?;
    let part = |ask: &GangAsk<'_>| GangPart {
        members: ask.outstanding,
        ports: ask.request.terms.resources.built_in()[3],
    };
    let (parts, first): (Vec<GangPart>, _) =
        (members.iter().map(part).collect(), members[0].request);
    for GangAsk { request, position, .. } in members {
        if request.terms.partition != first.terms.partition {
            let detail = format!(
                "a gang keeps to one partition, and {} asks for {} while {} asks for {}",
                first.id, first.terms.partition, request.id, request.terms.partition
            );
            return Err(at(*position)(Problem::invalid("partition", detail)));
        }
        if let Some(launch) = &request.terms.launch {
            launch.check_gang(&parts).map_err(|problem| at(*position)(problem.within("launch")))?;
        }
    }
    Ok(())
}
