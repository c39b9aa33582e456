//! One `/bin/true` at a time: plain, from an image that the node holds, and through runc.

use std::path::Path;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use creel_client::{Client, Event, Master};
use creel_common::launch::LaunchSpec;
use creel_common::lifecycle::FinalStatus;
use creel_common::resource_request::Ask;
use creel_common::time::Span;
use creel_common::wire::Submission;
use creel_load::median;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::Command;

use crate::Args;
use crate::processes::{output_of, start_node};
use crate::report::Section;
use crate::report::Target::AtMost;

const ROUNDS: usize = 50;
const IMAGE_SCRIPT: &str = include_str!("../serve_image.py");

/// In milliseconds. Creel's are of an application's first container, and of its second.
struct Sample {
    runc: f64,
    plain: [f64; 2],
    image: [f64; 2],
}

pub async fn run(args: &Args) -> Result<()> {
    if !nix::unistd::Uid::effective().is_root() {
        println!("\nStarts from an image: SKIPPED, since only root can mount one");
        return Ok(());
    }
    let title = "One /bin/true, from the ask until its exit is told";
    let rows = Section::new(title, args.repeat(sample).await?);
    rows.figure("runc run, ms", |it| it.runc);
    for (at, which) in ["an application's first", "its next"].into_iter().enumerate() {
        rows.figure(&format!("{which}, plain, ms"), |it| it.plain[at]);
        rows.figure(&format!("{which}, from an image, ms"), |it| it.image[at]);
        rows.judge("  over plain", AtMost(2.0), |it| it.image[at] / it.plain[at]);
        // Only the second is warm. The first asks the registry for its tag, and stores the answer.
        match at {
            0 => rows.figure("  over runc", |it| it.image[at] / it.runc),
            _ => rows.judge("  over runc", AtMost(0.2), |it| it.image[at] / it.runc),
        }
    }
    Ok(())
}

async fn sample(args: &Args) -> Result<Sample> {
    let bundle = tempfile::tempdir_in(&args.scratch)?;
    let mut registry = Command::new(&args.python);
    registry.args(["-c", IMAGE_SCRIPT]).arg(&args.registry).arg(bundle.path());
    let mut registry = registry.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    let output = BufReader::new(registry.stdout.take().context("it has no output")?);
    let name = output.lines().next_line().await?.context("cannot serve the image")?;
    let plain = LaunchSpec::command(["/bin/true"]);
    let image = LaunchSpec { image: Some(name.parse()?), ..plain.clone() };

    let mut manager = args.start_manager().await?;
    let mut node = start_node(args, &manager, &[]).await?;
    // This one pulls it.
    time_two(&manager.admin, &image).await?;
    let mut rounds = Vec::new();
    for _ in 0..ROUNDS {
        rounds.push(Sample {
            runc: time_runc(bundle.path()).await?,
            plain: time_two(&manager.admin, &plain).await?,
            image: time_two(&manager.admin, &image).await?,
        });
    }
    node.kill().await?;
    manager.kill().await?;
    registry.wait().await?;
    let of = |figure: &dyn Fn(&Sample) -> f64| median(rounds.iter().map(figure));
    Ok(Sample {
        runc: of(&|it| it.runc),
        plain: [0, 1].map(|at| of(&|it| it.plain[at])),
        image: [0, 1].map(|at| of(&|it| it.image[at])),
    })
}

async fn time_runc(bundle: &Path) -> Result<f64> {
    let mut runc = Command::new("runc");
    runc.arg("--root").arg(bundle.join("state")).args(["run", "--bundle"]).arg(bundle);
    let start = Instant::now();
    output_of(runc.arg(format!("creel-bench-{}", std::process::id()))).await?;
    Ok(start.elapsed().as_secs_f64() * 1000.0)
}

/// In a new application, so the first has a new supervisor and a new sandbox.
async fn time_two(client: &Client, spec: &LaunchSpec) -> Result<[f64; 2]> {
    let submission =
        Submission { name: "start".into(), queue: Some("q0".to_owned()), ..Default::default() };
    let app = client.submit_once(&submission).await?;
    let (mut master, _) = Master::register(client.clone(), app.id).await?;
    let mut times = [0.0; 2];
    for (time, count) in times.iter_mut().zip(1..) {
        let (launch, start) = (Some(Arc::new(spec.clone())), Instant::now());
        master.ask(Ask { count: Some(count), launch, ..Ask::new("true".parse()?) });
        let end = loop {
            let mut events = master.next(Span::from_secs(10)).await?.events.into_iter();
            let completion = |event| if let Event::Completed(it) = event { Some(it) } else { None };
            if let Some(end) = events.find_map(completion) {
                break end;
            }
        };
        *time = start.elapsed().as_secs_f64() * 1000.0;
        ensure!(end.exit_code == Some(0), "a task failed: {}", end.diagnostics);
    }
    master.finish(FinalStatus::Succeeded, "").await?;
    Ok(times)
}
