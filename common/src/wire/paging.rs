//! Lists, and the query strings that filter and page them.

use serde::{Deserialize, Deserializer, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::UsageBy;
use crate::model::ids::RequestId;
use crate::model::labels::LabelKey;
use crate::model::lifecycle::{Action, AppState, ContainerState, NodeState};
use crate::model::names::{HostName, Rack, UserName};
use crate::model::sharing::Partition;
use crate::model::time::Day;
use crate::text::{ParseError, deserialize_parsed};

/// The size of a page where `limit` is not given.
pub const DEFAULT_PAGE_ITEMS: usize = 100;
/// The size of the largest page. A larger `limit` gives this many, and a `next`.
pub const MAX_PAGE_ITEMS: usize = 1000;

/// One page of a list.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Page<T> {
    pub items: Vec<T>,
    /// Pass this as `after` for the next page. Null on the last.
    pub next: Option<String>,
}

/// A query that can be moved on to its next page.
pub trait Paged {
    fn set_after(&mut self, after: String);
}

/// Declares a list's query string: its filters, then `limit` and `after`.
macro_rules! list_query {
    ($(#[$doc:meta])* $name:ident { $($(#[$field_doc:meta])* $field:ident: $type:ty,)* }) => {
        $(#[$doc])*
        #[derive(Debug, Clone, Default, Serialize, Deserialize, IntoParams)]
        #[serde(deny_unknown_fields)]
        #[into_params(parameter_in = Query)]
        pub struct $name {
            $($(#[$field_doc])* pub $field: Option<$type>,)*
            /// Items on the page: 100 by default, and 1,000 at most.
            pub limit: Option<usize>,
            /// The `next` of the page before.
            pub after: Option<String>,
        }

        impl Paged for $name {
            fn set_after(&mut self, after: String) {
                self.after = Some(after);
            }
        }
    };
}

/// A filter must not take an unknown state for one of a newer release, and match nothing.
fn known<'de, D: Deserializer<'de>, T: std::str::FromStr<Err = ParseError>>(
    deserializer: D,
) -> Result<Option<T>, D::Error> {
    deserialize_parsed(deserializer).map(Some)
}

list_query! {
    /// Filters the audit log.
    AuditQuery {
        user: String,
        action: Action,
        /// An application's, container's or token's ID, or a node's name.
        target: String,
        newest_first: bool,
    }
}

list_query! {
    /// Selects applications, oldest first.
    AppsQuery {
        #[serde(default, deserialize_with = "known")]
        state: AppState,
        user: UserName,
        /// A queue, with those below it.
        queue: String,
        name: String,
        r#type: String,
        tag: String,
        /// An ID or its number, or part of the name, the user or the queue in any case.
        search: String,
        /// True for only those that have not ended; false for only those that have.
        active: bool,
        newest_first: bool,
    }
}

list_query! {
    /// Selects an application's requests, in the order that they were first asked.
    RequestsQuery {
        /// True for only those with containers outstanding; false for only the others.
        waiting: bool,
    }
}

list_query! {
    /// Selects an application's containers, in the order granted.
    ContainersQuery {
        #[serde(default, deserialize_with = "known")]
        state: ContainerState,
        request_id: RequestId,
        node: HostName,
    }
}

list_query! {
    /// Selects nodes, by name.
    NodesQuery {
        #[serde(default, deserialize_with = "known")]
        state: NodeState,
        rack: Rack,
        partition: Partition,
        /// A label key that the node has.
        label: LabelKey,
        /// Part of the name or the rack, in any case.
        search: String,
    }
}

list_query! {
    /// Selects totals of usage.
    UsageQuery {
        /// `user` by default.
        by: UsageBy,
        /// Counts only this user's applications.
        user: UserName,
        /// Counts only this queue, with those below it.
        queue: String,
    }
}

list_query! {
    /// Selects usage, by day, user and queue.
    DailyUsageQuery {
        /// The first day.
        from: Day,
        /// The last day, which is included.
        to: Day,
        user: UserName,
        /// A queue, with those below it.
        queue: String,
    }
}

list_query! {
    /// Pages a list that has no filters.
    PageQuery {}
}
