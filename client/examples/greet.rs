// Greets from four nodes. With CREEL_URL and CREEL_TOKEN set: cargo run --example greet

use std::env;

use creel_client::model::launch::LaunchSpec;
use creel_client::model::lifecycle::FinalStatus;
use creel_client::model::resource_request::Ask;
use creel_client::model::wire::Submission;
use creel_client::{Client, Event, Master};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let client = Client::new(&env::var("CREEL_URL")?, env::var("CREEL_TOKEN")?.parse()?)?;
    let app =
        client.submit_once(&Submission { name: "greet".into(), ..Default::default() }).await?;
    let (mut master, _) = Master::register(client, app.id).await?;

    master.ask(Ask { count: Some(4), ..Ask::new("greeters".parse()?) });
    let mut completed = 0;
    while completed < 4 {
        for event in master.next("10s".parse()?).await?.events {
            match event {
                Event::Granted(grant) => {
                    master.launch(grant.id, LaunchSpec::command(["echo", "hello from @node.name@"]))
                }
                Event::Completed(end) => {
                    let log =
                        master.client().logs(end.id, &Default::default()).await?.bytes().await?;
                    print!("{}", String::from_utf8_lossy(&log));
                    completed += 1;
                }
                _ => {}
            }
        }
    }
    master.finish(FinalStatus::Succeeded, "").await?;
    Ok(())
}
