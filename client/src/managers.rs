//! A cluster's resource managers, and finding the one that leads.

use std::time::Duration;

use parking_lot::Mutex;
use reqwest::Url;
use tokio::task::JoinSet;

use crate::Error;

/// While a call is unanswered, the others are asked this often whether they lead now.
const PROBE_INTERVAL: Duration = Duration::from_millis(1500);
const PROBE_TIMEOUT: Duration = Duration::from_millis(1500);

#[derive(Debug)]
pub struct Managers {
    /// At least one.
    given: Vec<Url>,
    state: Mutex<State>,
}

#[derive(Debug)]
struct State {
    current: Url,
    /// It has said that it leads, or a standby has, and no call to it has failed since.
    is_known: bool,
}

impl Managers {
    /// `list` has commas between its URLs.
    pub fn parse(list: &str) -> Result<Self, Error> {
        let parse = |text: &str| {
            let bad_url = |cause: String| Error::BadUrl { url: format!("{text:?}"), cause };
            let scheme = if text.contains("://") { "" } else { "http://" };
            match Url::parse(&format!("{scheme}{text}")).map_err(|it| bad_url(it.to_string()))? {
                url if matches!(url.scheme(), "http" | "https") => Ok(url),
                _ => Err(bad_url("Creel speaks only http and https".to_owned())),
            }
        };
        let urls = list.trim().trim_end_matches(',').split(',');
        let given: Vec<Url> = urls.map(str::trim).map(parse).collect::<Result<_, _>>()?;
        if let Some(odd) = given.iter().find(|url| url.scheme() != given[0].scheme()) {
            let cause = "give https:// for all of the list, or for none".to_owned();
            return Err(Error::BadUrl { url: odd.to_string(), cause });
        }
        Ok(Self { state: State { current: given[0].clone(), is_known: false }.into(), given })
    }

    pub fn given(&self) -> &[Url] {
        &self.given
    }

    pub fn current(&self) -> Url {
        self.state.lock().current.clone()
    }

    /// The leader if one can be found, and otherwise each in turn.
    pub async fn choose(&self, http: &reqwest::Client) -> Url {
        if self.given.len() > 1
            && !self.state.lock().is_known
            && let Some(leader) = probe(http, self.given.iter()).await
        {
            self.follow(leader);
        }
        self.current()
    }

    pub fn follow(&self, leader: Url) {
        *self.state.lock() = State { current: leader, is_known: true };
    }

    /// The next call looks for the leader afresh.
    pub fn doubt(&self, failed: &Url) {
        let mut state = self.state.lock();
        if state.current == *failed {
            let next = self.given.iter().position(|url| url == failed).map_or(0, |at| at + 1);
            *state =
                State { current: self.given[next % self.given.len()].clone(), is_known: false };
        }
    }

    /// Returns once another leads. A frozen leader closes no connection, so nothing else would show it.
    pub async fn until_replaced(&self, http: &reqwest::Client, called: &Url) {
        let others = || self.given.iter().filter(|url| url.origin() != called.origin());
        if others().next().is_none() {
            return std::future::pending().await;
        }
        let listed = self.given.iter().find(|url| url.origin() == called.origin());
        let called = &listed.cloned().or_else(|| called.join("/").ok());
        loop {
            tokio::time::sleep(PROBE_INTERVAL).await;
            // It may be the same one by another name, which is only slow.
            if let Some(leader) = probe(http, others()).await
                && probe(http, called.iter()).await.is_none()
            {
                return self.follow(leader);
            }
        }
    }

    /// The address at `base` of what `url` is at the first of the list.
    pub fn moved(&self, url: &Url, base: &Url) -> Url {
        let folder = |url: &Url| url.path().trim_end_matches('/').to_owned();
        let rest = url.path().strip_prefix(&folder(&self.given[0])).unwrap_or(url.path());
        let mut moved = base.clone();
        moved.set_path(&(folder(base) + rest));
        moved.set_query(url.query());
        moved
    }
}

/// The first that says that it leads.
async fn probe(http: &reqwest::Client, urls: impl Iterator<Item = &Url>) -> Option<Url> {
    let mut probes = JoinSet::new();
    for base in urls.cloned() {
        let mut url = base.clone();
        url.set_path(&format!("{}/readyz", base.path().trim_end_matches('/')));
        let sent = http.get(url).timeout(PROBE_TIMEOUT).send();
        probes.spawn(async move {
            let reply = sent.await.ok()?;
            let leads = reply.status().is_success();
            // Read to its end, so that the connection can be used again.
            reply.bytes().await.ok().filter(|_| leads).map(|_| base)
        });
    }
    while let Some(answer) = probes.join_next().await {
        if let Ok(Some(leader)) = answer {
            return Some(leader);
        }
    }
    None
}
