//! One call: who makes it, and with what parameters and body.

use std::str::FromStr;
use std::sync::Arc;

use axum::extract::{FromRequest, Request};
use axum::http::header::{AUTHORIZATION, CONTENT_TYPE, HOST, ORIGIN};
use creel_common::ids::{AppId, ContainerId};
use creel_common::names::UserName;
use creel_common::problem::{Code, Problem};
use creel_common::server::{Body, acquire_all_permits, bearer_token, presented_token};
use creel_common::text::quoted;
use creel_rm::service::Service;
use creel_rm::service::access::{AppManager, AppReader, Caller, Reader, Right, Submitter};
use creel_scheduler::{AppRecord, Cursor};
use serde_json::Value;

use super::PREFIX;
use super::reply::Fault;
use crate::gateways;

pub struct Call {
    pub service: Arc<Service>,
    pub caller: Caller,
    pub reader: Reader,
    /// Whom a gateway names in `doAs`.
    pub acts_for: Option<UserName>,
    /// `SCHEME://HOST:PORT`, as the caller reached it.
    pub origin: String,
    parameters: Vec<(String, String)>,
}

pub type Choices = Result<Vec<&'static str>, Fault>;

/// A body, which is read only once its caller is known to be allowed.
pub struct UnreadBody(Request);

impl UnreadBody {
    pub async fn json(self) -> Result<Value, Fault> {
        let kind = self.0.headers().get(CONTENT_TYPE).and_then(|value| value.to_str().ok());
        if kind.is_some_and(|kind| kind.contains("xml")) {
            return Err(Fault::bad("Creel reads only JSON bodies; send application/json"));
        }
        Ok(Body::from_request(self.0, &()).await?.0)
    }
}

/// The parts of the path after the prefix.
pub fn segments(path: &str) -> Vec<String> {
    let parts =
        path.strip_prefix(PREFIX).unwrap_or_default().split('/').filter(|it| !it.is_empty());
    parts
        .map(|part| percent_encoding::percent_decode_str(part).decode_utf8_lossy().into())
        .collect()
}

impl Call {
    /// `user.name` proves nothing, so no notice is taken of it.
    pub async fn authenticate(
        service: Arc<Service>,
        request: Request,
    ) -> Result<(Self, UnreadBody), Fault> {
        let (parts, body) = request.into_parts();
        let (headers, is_read) = (&parts.headers, parts.method.is_safe());
        let is_open = is_read && service.config().yarn.anonymous_reads;
        let caller = match presented_token(headers) {
            Some(token) => service.authenticate(&token).await?,
            None if is_open && !headers.contains_key(AUTHORIZATION) => Caller::Viewer,
            None => {
                let detail = "this needs a Creel token, as `Authorization: Bearer TOKEN` or as a \
                    Basic password; for reads, an admin may set yarn.anonymous_reads";
                return Err(Problem::new(Code::Unauthenticated, detail).into());
            }
        };
        // A browser sends a password that it has remembered along with any other site's form.
        if !is_read && headers.contains_key(ORIGIN) && bearer_token(headers).is_err() {
            let detail = "a web page must send its token as `Authorization: Bearer TOKEN`";
            return Err(Problem::new(Code::Forbidden, detail).into());
        }
        let reader = Reader::of(caller.clone())?;
        if is_read {
            acquire_all_permits().await?;
        }
        let host = headers.get(HOST).and_then(|host| host.to_str().ok()).unwrap_or("localhost");
        let query = parts.uri.query().unwrap_or_default().as_bytes();
        let parameters = Vec::from_iter(form_urlencoded::parse(query).into_owned());
        let proxied = parameters.iter().find(|it| it.0.eq_ignore_ascii_case("doAs"));
        let acts_for = proxied.map(|it| it.1.parse::<UserName>()).transpose();
        let acts_for = acts_for.map_err(|error| Problem::invalid("doAs", error))?;
        if acts_for.is_some() {
            service.acting_for(Submitter::of(caller.clone())?, acts_for.clone()).await?;
        }
        let origin = format!("{}://{host}", service.ports.scheme);
        let call = Self { service, caller, reader, acts_for, origin, parameters };
        Ok((call, UnreadBody(Request::from_parts(parts, body))))
    }

    pub fn parameter(&self, name: &str) -> Option<&str> {
        let found = self.parameters.iter().find(|(key, value)| key == name && !value.is_empty());
        found.map(|(_, value)| &**value)
    }

    /// It may be repeated, and have commas.
    pub fn list(&self, name: &str) -> Vec<&str> {
        let values = self.parameters.iter().filter(|(key, _)| key == name);
        let items = values.flat_map(|(_, value)| value.split(',')).map(str::trim);
        items.filter(|item| !item.is_empty()).collect()
    }

    /// The items of a list as they are spelt in `known`, or else the first that is not there.
    fn choices(&self, name: &str, known: &[&'static str]) -> Result<Vec<&'static str>, &str> {
        let find =
            |item| known.iter().find(|it| it.eq_ignore_ascii_case(item)).copied().ok_or(item);
        self.list(name).into_iter().map(find).collect()
    }

    /// Reads a list from `known`, with the refusal that YARN words for each `what`.
    pub fn checked_choices(&self, name: &str, what: &str, known: &[&'static str]) -> Choices {
        self.choices(name, known).map_err(|item| {
            let (item, known) = (quoted(item), known.join(", "));
            Fault::bad(format!("Invalid {what} {item} specified. It should be one of [{known}]"))
        })
    }

    /// Reads a list from `known`, with the refusal that Java has for any enum.
    pub fn enum_values(&self, name: &str, known: &[&'static str]) -> Choices {
        self.choices(name, known).map_err(|item| {
            Fault::illegal_argument(format!("{} is not one of {}", quoted(item), known.join(", ")))
        })
    }

    pub fn number<T: FromStr>(&self, name: &str) -> Result<Option<T>, Fault> {
        let parse = |text: &str| {
            text.trim().parse().map_err(|_| Fault::bad(format!("{name} value must be a number!")))
        };
        self.parameter(name).map(parse).transpose()
    }

    pub async fn record(&self, id: &str) -> Result<(AppRecord, Cursor), Fault> {
        let id = app_id(id)?;
        let record = self.service.app_record(self.app_reader(id).await?).await;
        record.map_err(|problem| about_app(id, problem))
    }

    async fn check_owner(&self, id: AppId) -> Result<(), Fault> {
        let checked = gateways::check_owner(&self.service, self.acts_for.as_ref(), id).await;
        checked.map_err(|problem| about_app(id, problem))
    }

    pub async fn app_reader(&self, id: AppId) -> Result<AppReader, Fault> {
        self.check_owner(id).await?;
        let reader = self.service.app_reader(self.caller.clone(), Ok(id)).await;
        reader.map_err(|problem| about_app(id, problem))
    }

    pub async fn app_manager(&self, id: AppId) -> Result<AppManager, Fault> {
        self.check_owner(id).await?;
        let manager = self.service.app_manager(self.caller.clone(), Ok(id)).await;
        manager.map_err(|problem| about_app(id, problem))
    }

    /// The application's page in the dashboard.
    pub fn page_of(&self, app: AppId) -> String {
        format!("{}/cluster/app/{app}", self.origin)
    }

    pub fn logs_of(&self, container: ContainerId) -> String {
        format!("{}/#/apps/{}?logs={container}", self.origin, container.app)
    }

    pub fn location(&self, rest: &str) -> String {
        format!("{}{PREFIX}/{rest}", self.origin)
    }
}

pub fn app_id(text: &str) -> Result<AppId, Fault> {
    text.parse().map_err(|_| Fault::bad(format!("Invalid ApplicationId: {}", quoted(text))))
}

fn about_app(id: AppId, problem: Problem) -> Fault {
    if problem.code == Code::NotFound {
        Fault::not_found(format!("app with id: {id} not found"))
    } else {
        problem.into()
    }
}
