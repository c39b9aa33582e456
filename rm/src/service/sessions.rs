//! Reaching into a running container. Each use is audited before it begins.

use bytes::Bytes;
use creel_common::ids::ContainerId;
use creel_common::lifecycle::Action;
use creel_common::problem::{Code, Problem};
use creel_common::text::quoted;
use creel_common::wire::{ExecQuery, ForwardQuery, StdinQuery, StdinTaken};
use creel_scheduler::AuditRecord;
use reqwest::{Method, StatusCode, Upgraded};

use super::Service;
use super::access::{AppOwner, Operator};
use super::node_calls::{refusal_of, send, unreachable};

/// One that is forgotten is only audited again.
const WRITERS_KEPT: usize = 1024;

impl Service {
    pub async fn exec(
        &self,
        Operator(user): Operator,
        id: ContainerId,
        query: ExecQuery,
    ) -> Result<Upgraded, Problem> {
        // Not the arguments, which may hold secrets.
        let program =
            query.words()?.map_or_else(|| "a shell".to_owned(), |words| quoted(&words[0]));
        self.node_running(id).await?;
        self.note(AuditRecord::new(user, Action::ContainerEntered, id).with(program)).await?;
        self.open_stream(id, "exec", &query).await
    }

    pub async fn forward(
        &self,
        Operator(user): Operator,
        id: ContainerId,
        query: ForwardQuery,
    ) -> Result<Upgraded, Problem> {
        self.node_running(id).await?;
        let port = format!("port {}", query.port);
        self.note(AuditRecord::new(user, Action::PortForwarded, id).with(port)).await?;
        self.open_stream(id, "forward", &query).await
    }

    /// A gateway may too, since it chose the command that reads this.
    pub async fn write_stdin(
        &self,
        owner: AppOwner,
        id: ContainerId,
        query: StdinQuery,
        bytes: Bytes,
    ) -> Result<StdinTaken, Problem> {
        let (history, node) = self.node_running(id).await?;
        if !history.container.launch.as_ref().is_some_and(|spec| spec.stdin) {
            let detail = format!("{id} was launched without `stdin`, and reads /dev/null");
            return Err(Problem::new(Code::Unsupported, detail));
        }
        let writer = (id, owner.name);
        if !self.stdin_writers.lock().contains(&writer) {
            self.note(AuditRecord::new(&writer.1, Action::StdinOpened, id)).await?;
            let mut writers = self.stdin_writers.lock();
            writers.truncate(WRITERS_KEPT - 1);
            writers.push_front(writer);
        }
        let unreachable = |cause: String| unreachable("the container is", &node, cause);
        let request = self.node_request(Method::POST, &node, id, "stdin").query(&query).body(bytes);
        let response = send(request).await.map_err(unreachable)?;
        match response.status() {
            StatusCode::OK => {
                response.json().await.map_err(|_| unreachable("broke off its reply".to_owned()))
            }
            _ => Err(refusal_of(response, &node).await),
        }
    }
}
