//! Room on a node that is kept for waiting requests. Others see it as taken.

use std::sync::Arc;

use creel_common::resources::{Assignment, Resources};

use super::{Node, Nodes};
use crate::keys::{NodeKey, RequestRef};

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Reserved {
    pub amounts: Resources,
    /// For each container that only particular cores or devices will do for: its size, and those.
    pub parts: Vec<(Resources, Arc<Assignment>)>,
}

impl Reserved {
    fn add(&mut self, other: &Self) {
        self.amounts.add(&other.amounts);
        self.parts.extend_from_slice(&other.parts);
    }
}

impl From<Resources> for Reserved {
    fn from(amounts: Resources) -> Self {
        Self { amounts, parts: Vec::new() }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Claim {
    pub holder: RequestRef,
    pub room: Reserved,
    /// It restores a guarantee, and so comes before those that only end a long wait.
    pub is_urgent: bool,
}

impl Node {
    /// What is reserved ahead of `holder`, which is everything if it has no claim here.
    pub fn reserved_before(&self, holder: Option<RequestRef>) -> Reserved {
        let mut reserved = Reserved::default();
        let ahead = self.claims.iter().take_while(|claim| Some(claim.holder) != holder);
        ahead.for_each(|claim| reserved.add(&claim.room));
        reserved
    }

    pub fn reserved_by(&self, counts: impl Fn(RequestRef) -> bool) -> Reserved {
        let mut reserved = Reserved::default();
        let counted = self.claims.iter().filter(|claim| counts(claim.holder));
        counted.for_each(|claim| reserved.add(&claim.room));
        reserved
    }
}

impl Nodes {
    pub fn claim(&mut self, key: NodeKey, claim: Claim) {
        let claims = &mut self.nodes[key.0 as usize].claims;
        match claims.iter_mut().find(|known| known.holder == claim.holder) {
            Some(known) => known.room.add(&claim.room),
            None => claims
                .insert(claims.partition_point(|known| known.is_urgent >= claim.is_urgent), claim),
        }
        self.recount_claims(key);
    }

    /// Gives up one container of `amounts` from a claim, or all of it.
    pub fn unclaim(&mut self, key: NodeKey, holder: RequestRef, amounts: Option<&Resources>) {
        self.nodes[key.0 as usize].claims.retain_mut(|claim| {
            if claim.holder == holder {
                let room = &mut claim.room;
                room.amounts =
                    amounts.map_or(Resources::NONE, |amounts| room.amounts.minus(amounts));
                room.parts.pop();
            }
            !claim.room.amounts.is_zero()
        });
        self.recount_claims(key);
        self.mark_freed(key);
    }

    fn recount_claims(&mut self, key: NodeKey) {
        let node = &mut self.nodes[key.0 as usize];
        node.ledger.set_reserved(node.reserved_before(None));
        self.reindex_room(key);
    }
}
