//! The client protocol, with which users submit, watch and kill applications.

use super::{
    ApplicationAttemptId, ApplicationId, AskRow, ContainerLaunchContext, NodeId, NodeReport,
    Priority, ResourceType, Token, YarnContainerId, YarnResource,
};

messages! {
    NewApplication {
        1 id: ApplicationId [message, required],
        2 maximum: YarnResource [message, required],
    }
    SubmitRequest {
        1 context: SubmissionContext [message, required],
    }
    SubmissionContext {
        1 id: ApplicationId [message, required],
        2 name: String [string, required],
        3 queue: String [string, required],
        4 priority: Option<Priority> [message, optional],
        5 launch: ContainerLaunchContext [message, required],
        6 cancels_tokens: Option<bool> [bool, optional],
        7 is_unmanaged: bool [bool, required],
        8 max_attempts: i32 [int32, required],
        9 size: Option<YarnResource> [message, optional],
        10 kind: String [string, required],
        11 keeps_containers: bool [bool, required],
        12 tags: Vec<String> [string, repeated],
        13 attempt_window_ms: i64 [int64, required],
        15 reservation: Option<ApplicationId> [message, optional],
        16 label: String [string, required],
        17 master_asks: Vec<AskRow> [message, repeated],
        18 timeouts: Vec<Timeout> [message, repeated],
    }
    Timeout {
        2 seconds: i64 [int64, required],
    }
    AboutApplication {
        1 id: ApplicationId [message, required],
    }
    AboutAttempt {
        1 id: ApplicationAttemptId [message, required],
    }
    AboutContainer {
        1 id: YarnContainerId [message, required],
    }
    KillRequest {
        1 id: ApplicationId [message, required],
        2 diagnostics: String [string, required],
    }
    KillResponse {
        1 is_completed: bool [bool, required],
    }
    MoveRequest {
        1 id: ApplicationId [message, required],
        2 queue: String [string, required],
    }
    PriorityRequest {
        1 id: ApplicationId [message, required],
        2 priority: Priority [message, required],
    }
    PriorityResponse {
        1 priority: Priority [message, required],
    }
    SignalRequest {
        1 id: YarnContainerId [message, required],
        2 command: i32 [int32, required],
    }
    ApplicationsRequest {
        1 kinds: Vec<String> [string, repeated],
        2 states: Vec<i32> [int32, repeated, packed = "false"],
        3 users: Vec<String> [string, repeated],
        4 queues: Vec<String> [string, repeated],
        5 limit: Option<i64> [int64, optional],
        6 started_from: Option<i64> [int64, optional],
        7 started_until: Option<i64> [int64, optional],
        8 finished_from: Option<i64> [int64, optional],
        9 finished_until: Option<i64> [int64, optional],
        10 tags: Vec<String> [string, repeated],
        11 scope: i32 [int32, required],
        12 name: Option<String> [string, optional],
    }
    /// On the wire, a list of one is also a single report.
    ApplicationReports {
        1 items: Vec<ApplicationReport> [message, repeated],
    }
    ApplicationReport {
        1 id: ApplicationId [message, required],
        2 user: String [string, required],
        3 queue: String [string, required],
        4 name: String [string, required],
        5 host: String [string, required],
        6 rpc_port: i32 [int32, required],
        7 client_token: Option<Token> [message, optional],
        8 state: i32 [int32, required],
        9 tracking_url: String [string, required],
        10 diagnostics: String [string, required],
        11 started_at: i64 [int64, required],
        12 finished_at: i64 [int64, required],
        13 final_status: i32 [int32, required],
        14 usage: UsageReport [message, required],
        15 original_tracking_url: String [string, required],
        16 attempt: ApplicationAttemptId [message, required],
        17 progress: f32 [float, required],
        18 kind: String [string, required],
        19 master_token: Option<Token> [message, optional],
        20 tags: Vec<String> [string, repeated],
        21 log_aggregation: i32 [int32, required],
        22 is_unmanaged: bool [bool, required],
        23 priority: Priority [message, required],
        24 label: String [string, required],
        25 master_label: String [string, required],
        26 timeouts: Vec<TimeoutEntry> [message, repeated],
        27 launched_at: i64 [int64, required],
        28 submitted_at: i64 [int64, required],
    }
    UsageReport {
        1 containers: i32 [int32, required],
        2 reserved_containers: i32 [int32, required],
        3 used: YarnResource [message, required],
        4 reserved: YarnResource [message, required],
        5 needed: YarnResource [message, required],
        6 memory_seconds: i64 [int64, required],
        7 vcore_seconds: i64 [int64, required],
        12 seconds: Vec<NumberEntry> [message, repeated],
        13 preempted_seconds: Vec<NumberEntry> [message, repeated],
    }
    NumberEntry {
        1 key: String [string, required],
        2 value: i64 [int64, required],
    }
    TimeoutEntry {
        1 kind: i32 [int32, required],
        2 timeout: TimeoutReport [message, required],
    }
    TimeoutReport {
        1 kind: i32 [int32, required],
        2 expires_at: String [string, required],
        3 remaining_seconds: i64 [int64, required],
    }
    AttemptReports {
        1 items: Vec<AttemptReport> [message, repeated],
    }
    AttemptReport {
        1 id: ApplicationAttemptId [message, required],
        2 host: String [string, required],
        3 rpc_port: i32 [int32, required],
        4 tracking_url: String [string, required],
        5 diagnostics: String [string, required],
        6 state: i32 [int32, required],
        7 master: Option<YarnContainerId> [message, optional],
        8 original_tracking_url: String [string, required],
        9 started_at: i64 [int64, required],
        10 finished_at: i64 [int64, required],
    }
    ContainerReports {
        1 items: Vec<YarnContainerReport> [message, repeated],
    }
    YarnContainerReport {
        1 id: YarnContainerId [message, required],
        2 size: YarnResource [message, required],
        3 node: NodeId [message, required],
        4 priority: Priority [message, required],
        5 created_at: i64 [int64, required],
        6 finished_at: i64 [int64, required],
        7 diagnostics: String [string, required],
        8 log_url: String [string, required],
        9 exit_status: i32 [int32, required],
        10 state: i32 [int32, required],
        11 node_http_address: String [string, required],
    }
    NodesRequest {
        1 states: Vec<i32> [int32, repeated, packed = "false"],
    }
    NodeReports {
        1 items: Vec<NodeReport> [message, repeated],
    }
    MetricsResponse {
        1 metrics: ClusterMetrics [message, required],
    }
    ClusterMetrics {
        1 nodes: i32 [int32, required],
        2 decommissioned: i32 [int32, required],
        3 active: i32 [int32, required],
        4 lost: i32 [int32, required],
        5 unhealthy: i32 [int32, required],
        7 decommissioning: i32 [int32, required],
    }
    QueueRequest {
        1 name: String [string, required],
        3 with_children: bool [bool, required],
        4 is_recursive: bool [bool, required],
    }
    QueueResponse {
        1 queue: QueueInfo [message, required],
    }
    QueueInfo {
        1 name: String [string, required],
        2 capacity: f32 [float, required],
        3 max_capacity: f32 [float, required],
        4 current_capacity: f32 [float, required],
        5 state: i32 [int32, required],
        6 children: Vec<QueueInfo> [message, repeated],
        8 labels: Vec<String> [string, repeated],
        10 statistics: QueueStatistics [message, required],
        15 path: String [string, required],
    }
    QueueStatistics {
        1 apps_submitted: i64 [int64, required],
        2 apps_running: i64 [int64, required],
        3 apps_pending: i64 [int64, required],
        4 apps_completed: i64 [int64, required],
        5 apps_killed: i64 [int64, required],
        6 apps_failed: i64 [int64, required],
        7 active_users: i64 [int64, required],
        8 available_mb: i64 [int64, required],
        9 allocated_mb: i64 [int64, required],
        10 pending_mb: i64 [int64, required],
        11 reserved_mb: i64 [int64, required],
        12 available_vcores: i64 [int64, required],
        13 allocated_vcores: i64 [int64, required],
        14 pending_vcores: i64 [int64, required],
        15 reserved_vcores: i64 [int64, required],
        16 allocated_containers: i64 [int64, required],
        17 pending_containers: i64 [int64, required],
        18 reserved_containers: i64 [int64, required],
    }
    QueueRights {
        1 items: Vec<RightsInQueue> [message, repeated],
    }
    RightsInQueue {
        1 queue: String [string, required],
        2 rights: Vec<i32> [int32, repeated, packed = "false"],
    }
    TimeoutsRequest {
        1 id: ApplicationId [message, required],
        2 items: Vec<NewTimeout> [message, repeated],
    }
    TimeoutsResponse {
        1 items: Vec<NewTimeout> [message, repeated],
    }
    NewTimeout {
        1 kind: i32 [int32, required],
        2 expires_at: String [string, required],
    }
    /// The identifier of a token with which a client calls a master.
    ClientOfMaster {
        1 attempt: ApplicationAttemptId [message, required],
        2 user: String [string, required],
    }
    DelegationRequest {
        1 renewer: String [string, required],
    }
    /// The token that was asked for, or that is to be renewed or cancelled.
    OneToken {
        1 token: Token [message, required],
    }
    Renewal {
        1 expires_at: u64 [uint64, required],
    }
    ResourceTypes {
        1 items: Vec<ResourceType> [message, repeated],
    }
    NodeLabels {
        2 items: Vec<NodeLabel> [message, repeated],
    }
    NodeLabel {
        1 name: String [string, required],
        2 is_exclusive: bool [bool, required],
    }
}
