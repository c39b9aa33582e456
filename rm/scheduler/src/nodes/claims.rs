//! Room on a node that is kept for waiting requests. Others see it as taken.

use creel_common::resources::Resources;

use super::{Node, NodeKey, Nodes};
use crate::reservations::Holder;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Claim {
    pub holder: Holder,
    pub amounts: Resources,
    /// It restores a guarantee, and so comes before those that only end a long wait.
    pub is_urgent: bool,
}

impl Node {
    /// What is reserved ahead of `holder`, which is everything if it has no claim here.
    pub fn reserved_before(&self, holder: Option<Holder>) -> Resources {
        let ahead = self.claims.iter().take_while(|claim| Some(claim.holder) != holder);
        ahead.fold(Resources::NONE, |sum, claim| sum.plus(&claim.amounts))
    }
}

impl Nodes {
    pub fn claim(&mut self, key: NodeKey, claim: Claim) {
        let claims = &mut self.nodes[key.0 as usize].claims;
        match claims.iter_mut().find(|known| known.holder == claim.holder) {
            Some(known) => known.amounts.add(&claim.amounts),
            None => claims
                .insert(claims.partition_point(|known| known.is_urgent >= claim.is_urgent), claim),
        }
        self.recount_claims(key);
    }

    /// Gives up `amounts` of a claim, or all of it.
    pub fn unclaim(&mut self, key: NodeKey, holder: Holder, amounts: Option<&Resources>) {
        self.nodes[key.0 as usize].claims.retain_mut(|claim| {
            if claim.holder == holder {
                claim.amounts =
                    amounts.map_or(Resources::NONE, |amounts| claim.amounts.minus(amounts));
            }
            !claim.amounts.is_zero()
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
