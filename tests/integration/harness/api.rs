//! Plain HTTP and untyped JSON, so that the tests hold the server to the names in its contract.

use std::sync::LazyLock;

use reqwest::header::HeaderMap;
use serde_json::Value;

static RUNTIME: LazyLock<tokio::runtime::Runtime> =
    LazyLock::new(|| tokio::runtime::Runtime::new().unwrap());

#[derive(Clone)]
pub struct Api {
    pub url: String,
    pub token: Option<String>,
    http: reqwest::Client,
}

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub text: String,
}

impl Reply {
    #[track_caller]
    pub fn json(&self) -> Value {
        assert!((200..300).contains(&self.status), "{self:?}");
        serde_json::from_str(&self.text).unwrap()
    }

    /// Checks that this is a whole problem document with `status`, and returns it.
    #[track_caller]
    pub fn problem(&self, status: u16) -> Value {
        assert_eq!(self.status, status, "{}", self.text);
        assert_eq!(self.headers["content-type"], "application/problem+json");
        let problem: Value = serde_json::from_str(&self.text).unwrap();
        assert_eq!(problem["status"], status);
        assert!(
            ["type", "title", "code", "detail"].iter().all(|field| problem[field].is_string()),
            "{problem}"
        );
        problem
    }
}

impl Api {
    pub fn new(url: &str, token: Option<&str>) -> Self {
        // No idle connections, which a restart would leave dead.
        let http = creel_client::http::plain()
            .pool_max_idle_per_host(0)
            .timeout(super::PATIENCE)
            .build()
            .unwrap();
        Self { url: url.to_owned(), token: token.map(str::to_owned), http }
    }

    pub fn with_token(&self, token: Option<&str>) -> Self {
        Self { token: token.map(str::to_owned), ..self.clone() }
    }

    pub fn send_with(
        &self,
        method: &str,
        path: &str,
        headers: &[(&str, &str)],
        body: impl ToString,
    ) -> Reply {
        let mut request = self
            .http
            .request(method.parse().unwrap(), format!("{}{path}", self.url))
            .body(body.to_string());
        if let Some(token) = &self.token {
            request = request.bearer_auth(token);
        }
        for (name, value) in headers {
            request = request.header(*name, *value);
        }
        RUNTIME.block_on(async {
            let response = request.send().await.unwrap();
            Reply {
                status: response.status().as_u16(),
                headers: response.headers().clone(),
                text: response.text().await.unwrap(),
            }
        })
    }

    pub fn send(&self, method: &str, path: &str, body: impl ToString) -> Reply {
        self.send_with(method, path, &[], body)
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Value {
        self.send("GET", path, "").json()
    }

    #[track_caller]
    pub fn post(&self, path: &str, body: Value) -> Value {
        self.send("POST", path, body).json()
    }

    /// Reads a reply that does not end until it has `wanted`, or to its end if it does.
    pub fn stream_until(
        &self,
        path: &str,
        headers: &[(&str, &str)],
        meanwhile: impl FnOnce(),
        wanted: &str,
    ) -> String {
        let mut request =
            self.http.get(format!("{}{path}", self.url)).bearer_auth(self.token.as_ref().unwrap());
        for (name, value) in headers {
            request = request.header(*name, *value);
        }
        let mut response =
            RUNTIME.block_on(async { request.send().await }).unwrap().error_for_status().unwrap();
        meanwhile();
        let mut text = String::new();
        while !text.contains(wanted)
            && let Some(piece) = RUNTIME.block_on(response.chunk()).unwrap()
        {
            text.push_str(std::str::from_utf8(&piece).unwrap());
        }
        text
    }

    #[track_caller]
    pub fn logs(&self, container: &Value, query: &str) -> String {
        let reply = self.send(
            "GET",
            &format!("/v1/containers/{}/logs{query}", super::text(&container["id"])),
            "",
        );
        assert_eq!(reply.status, 200, "{}", reply.text);
        reply.text
    }
}
