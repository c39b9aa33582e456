//! The grants benchmark on PostgreSQL, with the same on SQLite as its baseline.

use anyhow::{Context, Result, ensure};
use creel_load::{ResourceManager, Workload, median};
use tokio::process::Command;

use crate::Args;
use crate::grants::{TIMED_CALLS, load_test_of};
use crate::report::Section;

struct Figures {
    grants_per_second: f64,
    quiet_millis: f64,
}

pub async fn run(args: &Args) -> Result<()> {
    let title = format!("PostgreSQL: {} nodes, {} masters", args.size.nodes, args.size.masters);
    let rows = Section::new(&title, args.repeat(sample).await?);
    rows.figure("one ID on SQLite, grants/s", |[sqlite, _]| sqlite.grants_per_second);
    rows.figure("one ID on PostgreSQL, grants/s", |[_, own]| own.grants_per_second);
    rows.figure("  % of SQLite", |[sqlite, own]| {
        100.0 * own.grants_per_second / sqlite.grants_per_second
    });
    rows.figure("ask to grant on SQLite, median ms", |[sqlite, _]| sqlite.quiet_millis);
    rows.figure("ask to grant on PostgreSQL, median ms", |[_, own]| own.quiet_millis);
    Ok(())
}

async fn sample(args: &Args) -> Result<[Figures; 2]> {
    let server = variable("CREEL_TEST_DATABASE_URL")?;
    let sqlite = measure(args, "").await?;
    psql(&server, "CREATE DATABASE creel_bench").await?;
    let own = measure(args, &format!("{server}&dbname=creel_bench")).await?;
    psql(&server, "DROP DATABASE creel_bench WITH (FORCE)").await?;
    Ok([sqlite, own])
}

async fn measure(args: &Args, database_url: &str) -> Result<Figures> {
    let manager = ResourceManager::start_on(&args.creel, &args.scratch, database_url).await?;
    load_test_of(manager, args, async |test| {
        let quiet_millis = median(test.ask_to_grant(TIMED_CALLS).await?);
        let grants = test.throughput(args.size, Workload::Grants, None).await?;
        Ok(Figures { grants_per_second: grants.grants_per_second, quiet_millis })
    })
    .await
}

pub fn variable(name: &str) -> Result<String> {
    std::env::var(name).with_context(|| format!("{name} is not set; run this with `make bench`"))
}

pub async fn psql(server: &str, statement: &str) -> Result<()> {
    let mut psql = Command::new(variable("CREEL_TEST_POSTGRES_BIN")? + "/psql");
    let status = psql.args(["--quiet", "--no-psqlrc", "--command", statement, server]).status();
    ensure!(status.await?.success(), "{statement} failed");
    Ok(())
}
