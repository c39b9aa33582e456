//! What the repository shows to users is true: its OpenAPI file, walk-through and example.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

use crate::harness::{Api, Cluster, creel, items, start_dev, stdout, text, until_some};

fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

fn output_of(command: &mut Command, admin: &Api) -> String {
    let output = command
        .env("CREEL_URL", &admin.url)
        .env("CREEL_TOKEN", admin.token.as_ref().unwrap())
        .env("no_proxy", "*")
        .output()
        .unwrap();
    assert!(
        output.status.success(),
        "{}{}",
        String::from_utf8_lossy(&output.stdout),
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn the_checked_in_openapi_file_is_the_one_served_and_its_references_resolve() {
    let served = Cluster::start("").admin.send("GET", "/openapi.json", "");
    let file = in_repository("docs/openapi.json");
    if std::env::var_os("UPDATE_OPENAPI").is_some() {
        fs::write(&file, &served.text).unwrap();
    }
    assert!(
        fs::read_to_string(file).unwrap() == served.text,
        "docs/openapi.json is out of date; run `make openapi`"
    );

    let document = served.json();
    let referenced: BTreeSet<&str> = served
        .text
        .split("\"#/components/schemas/")
        .skip(1)
        .map(|rest| rest.split('"').next().unwrap())
        .collect();
    assert!(
        ["ResourceRequest", "RequestId", "AppId", "Problem"]
            .iter()
            .all(|name| referenced.contains(name))
    );
    for name in referenced {
        assert!(document["components"]["schemas"][name].is_object(), "{name} is not defined");
    }
}

/// Whether `output` has each piece of `shown` in order. Pieces end at an ellipsis or a line's end.
fn shows(mut output: &str, shown: &str) -> bool {
    shown
        .split(['…', '\n'])
        .map(str::trim)
        .all(|piece| output.split_once(piece).map(|(_, rest)| output = rest).is_some())
}

#[test]
fn the_curl_walk_through_prints_what_it_shows() {
    let page = fs::read_to_string(in_repository("docs/masters/walkthrough.md")).unwrap();
    // Each `sh` block is a step, and a `text` block after it is its output.
    let mut steps: Vec<(&str, &str)> = Vec::new();
    for block in page.split("```").skip(1).step_by(2) {
        match block.split_once('\n').unwrap() {
            ("sh", commands) => steps.push((commands, "")),
            ("text", shown) => steps.last_mut().unwrap().1 = shown,
            (language, _) => panic!("a {language} block would not be run"),
        }
    }
    assert!(steps.iter().filter(|(_, shown)| !shown.is_empty()).count() >= 5);

    let home = tempfile::tempdir().unwrap();
    let (_dev, admin) = start_dev(home.path());
    let script: String =
        steps.iter().map(|(commands, _)| format!("{commands}\nprintf '\\f'\n")).collect();
    let output = output_of(
        Command::new("timeout").args(["60", "bash", "-euo", "pipefail", "-c", &script]),
        &admin,
    );
    assert_eq!(output.matches('\x0c').count(), steps.len());
    for ((commands, shown), printed) in steps.iter().zip(output.split('\x0c')) {
        assert!(shows(printed, shown), "{commands}\nprinted\n{printed}\nand not\n{shown}");
    }
}

#[test]
fn the_example_master_counts_the_words_in_real_files_near_their_data() {
    let home = tempfile::tempdir().unwrap();
    let (_dev, admin) = start_dev(home.path());
    let sources = fs::read_dir(in_repository("cli")).unwrap().map(|entry| entry.unwrap().path());
    let mut files: Vec<PathBuf> = sources.filter(|path| path.is_file()).collect();
    files.push(home.path().join("it's @node.name@.txt"));
    fs::write(files.last().unwrap(), "three more words").unwrap();
    let words: usize =
        files.iter().map(|path| fs::read_to_string(path).unwrap().split_whitespace().count()).sum();

    let mut example = Command::new("python3");
    example
        .arg(in_repository("examples/wordcount.py"))
        .args(["--json", "--splits", "6"])
        .args(&files);
    let report: Value = serde_json::from_str(&output_of(&mut example, &admin)).unwrap();
    assert_eq!((&report["words"], items(&report["splits"]).len()), (&words.into(), 6));
    for split in items(&report["splits"]) {
        assert_eq!((items(&split["stored_on"]).len(), &split["locality"]), (2, &"node".into()));
        assert!(items(&split["stored_on"]).contains(&split["node"]));
    }
    let app = format!("/v1/apps/{}", text(&report["app"]));
    assert_eq!(
        (&admin.get(&app)["state"], items(&admin.get(&format!("{app}/requests"))["items"]).len()),
        (&"finished".into(), 6)
    );
}

#[test]
fn the_example_job_files_and_the_client_crates_example_run() {
    let home = tempfile::tempdir().unwrap();
    let (_dev, admin) = start_dev(home.path());
    let submit = |name: &str, flags: &[&str]| {
        stdout(
            creel(home.path())
                .arg("submit")
                .args(flags)
                .arg(in_repository("examples").join(name))
                .output()
                .unwrap(),
        )
    };
    assert_eq!(submit("pipeline.toml", &["--follow"]), "total 500500\n");
    let sweep = submit("sweep.toml", &["--follow"]);
    assert!(sweep.lines().count() == 8 && sweep.contains("rate 0.4: 10 steps\n"), "{sweep}");

    let running = format!(
        "/v1/apps/{}/containers?request_id=web&state=running",
        submit("service.toml", &[]).trim()
    );
    let servers = until_some("both run", || {
        Some(admin.get(&running)).filter(|page| items(&page["items"]).len() == 2)
    });
    for server in items(&servers["items"]) {
        let mut curl = Command::new("curl");
        curl.args([
            "-sS",
            "--retry",
            "30",
            "--retry-delay",
            "1",
            "--retry-connrefused",
            text(&server["discovery"]["url"]),
        ]);
        assert_eq!(output_of(&mut curl, &admin), "Hello from Creel\n");
    }

    let greet = Path::new(env!("CARGO_BIN_EXE_creel")).with_file_name("examples/greet");
    assert!(greet.exists(), "`make test` builds this example");
    let greetings = output_of(&mut Command::new(greet), &admin);
    assert_eq!(greetings.lines().filter(|line| line.starts_with("hello from node")).count(), 4);
}

#[test]
fn every_configuration_in_the_manual_passes_its_check_with_no_warning() {
    let home = tempfile::tempdir().unwrap();
    for page in ["cluster/setup", "cluster/queues", "cluster/storage"] {
        let text = fs::read_to_string(in_repository(&format!("docs/{page}.md"))).unwrap();
        let blocks: Vec<&str> =
            text.split("```toml\n").skip(1).map(|rest| rest.split("```").next().unwrap()).collect();
        assert!(!blocks.is_empty(), "{page}");
        for block in blocks {
            fs::write(home.path().join("creel.toml"), block).unwrap();
            let output =
                creel(home.path()).args(["config", "check", "creel.toml"]).output().unwrap();
            assert!(output.status.success() && output.stderr.is_empty(), "{block}\n{output:?}");
        }
    }
}

/// The Rust names that the first release's docs and example show. This is checked by compiling.
#[expect(dead_code, reason = "it has only to compile")]
mod released_imports {
    use creel_client::model::launch::LaunchSpec;
    use creel_client::model::lifecycle::FinalStatus;
    use creel_client::model::resource_request::Ask;
    use creel_client::model::wire::Submission;
    use creel_client::{Client, Event, Master, Trust};

    async fn master(url: &str, token: &str) -> Result<(), Box<dyn std::error::Error>> {
        Master::register_from_env().await?;
        Client::trusting(url, token.parse()?, &Trust::default())?;
        let client = Client::new(url, token.parse()?)?;
        let app = client.submit_once(&Submission::default()).await?;
        let (mut master, _) = Master::register(client, app.id).await?;
        master.ask(Ask { count: Some(4), ..Ask::new("tasks".parse()?) });
        for event in master.next("10s".parse()?).await?.events {
            match event {
                Event::Granted(grant) => master.launch(grant.id, LaunchSpec::command(["true"])),
                Event::Completed(end) => {
                    master.client().logs(end.id, &Default::default()).await?.bytes().await?;
                }
                _ => {}
            }
        }
        master.finish(FinalStatus::Succeeded, "").await?;
        Ok(())
    }
}
