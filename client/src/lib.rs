//! A typed client for Creel's REST API.
//!
//! ```no_run
//! use creel_client::Client;
//! use creel_client::model::launch::LaunchSpec;
//! use creel_client::model::resource_request::Ask;
//! use creel_client::model::wire::{AllocateCall, Submission};
//!
//! # async fn example(token: &str) -> Result<(), Box<dyn std::error::Error>> {
//! let client = Client::new("http://127.0.0.1:8088", token.parse()?)?;
//! let app = client.submit(&Submission { name: "hello".into(), ..Default::default() }, None).await?;
//! let launch = LaunchSpec::command(["echo", "hello from @node.name@"]);
//! let ask = Ask { count: Some(2), launch: Some(launch.into()), ..Ask::new("greeters".parse()?) };
//! let call = AllocateCall { ask: vec![ask], wait: Some("10s".parse()?), ..Default::default() };
//! for grant in client.allocate(app.id, &call).await?.allocated {
//!     println!("{} got {} on {}", grant.request_id, grant.id, grant.node);
//! }
//! # Ok(())
//! # }
//! ```

mod error;
mod routes;
mod transport;

/// The values and bodies that the calls take and return.
pub use creel_common as model;
pub use error::Error;
pub use transport::{Client, Log, all_pages};
