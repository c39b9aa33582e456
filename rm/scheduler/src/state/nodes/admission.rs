//! Whose containers a node takes.

use std::collections::BTreeMap;
use std::sync::Arc;

use creel_common::access::{Identity, Principal};
use creel_common::names::UserName;
use creel_common::node::Isolation;

use super::Node;
use crate::state::counts::count_down;

/// Nodes that agree in it share a pool, so a search never meets those that would refuse its user.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Admission {
    Everyone,
    /// It cannot keep users apart, and becomes `Only` for the first to be given a container.
    FirstUser,
    Listed(Arc<[Principal]>),
    /// Last, since there may be one of these for every user.
    Only(UserName),
}

impl Admission {
    pub fn of(isolation: &Isolation) -> Self {
        match &isolation.allow_users[..] {
            [] if isolation.serves_one_user() => {
                isolation.sole_user.clone().map_or(Self::FirstUser, Self::Only)
            }
            [Principal::User(user)] => Self::Only(user.clone()),
            list if list.is_empty() || list.contains(&Principal::Everyone) => Self::Everyone,
            list => Self::Listed(list.into()),
        }
    }

    fn admits(&self, owner: &Identity) -> bool {
        match self {
            Self::Everyone | Self::FirstUser => true,
            Self::Listed(list) => owner.is_in(list),
            Self::Only(user) => *user == owner.user,
        }
    }
}

impl Node {
    /// `None`, here and in searches, asks about the node alone, whoever is to use it.
    pub fn admits(&self, owner: Option<&Identity>) -> bool {
        owner.is_none_or(|owner| {
            (!self.is_restricted || self.admission.admits(owner)) && self.can_read(&owner.user)
        })
    }

    /// A node manager of the first release, which lists no capability, could parse none of its
    /// orders once one had a name that it does not know for a user's.
    pub fn can_read(&self, user: &UserName) -> bool {
        user.is_plain() || !self.description().capabilities.is_empty()
    }

    pub fn awaits_first_user(&self) -> bool {
        self.is_restricted && self.admission == Admission::FirstUser
    }
}

/// How many running nodes have each admission other than `Everyone`.
#[derive(Debug, Clone, Default)]
pub struct Restrictions(BTreeMap<Admission, usize>);

impl Restrictions {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn count_in(&mut self, node: &Node) {
        if node.is_restricted {
            *self.0.entry(node.admission.clone()).or_default() += 1;
        }
    }

    pub fn count_out(&mut self, node: &Node) {
        count_down(&mut self.0, &node.admission, 1);
    }

    pub fn open_to(&self, owner: Option<&Identity>) -> Vec<&Admission> {
        let Some(owner) = owner.filter(|_| !self.0.is_empty()) else {
            return self.0.keys().collect();
        };
        let shared = self.0.keys().take_while(|it| !matches!(it, Admission::Only(_)));
        let own = self.0.get_key_value(&Admission::Only(owner.user.clone()));
        shared.filter(|it| it.admits(owner)).chain(own.map(|(it, _)| it)).collect()
    }

    pub fn name_a_group(&self) -> bool {
        let is_group = |it: &Principal| matches!(it, Principal::Group(_));
        self.0.keys().any(|it| matches!(it, Admission::Listed(list) if list.iter().any(is_group)))
    }
}
