//! Reads a log in the Standard Workload Format of the Parallel Workloads Archive.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use creel_common::document::Document;
use creel_common::text::quoted;
use creel_common::time::Span;
use creel_scheduler::BatchJob;

const MAX_FILE_BYTES: u64 = 256 << 20;
/// A job has 18, and those after the user are not read.
const FIELDS_READ: usize = 12;
const LARGEST_VALUE: f64 = 1e10;

pub struct Log {
    /// In order of submission.
    pub jobs: Vec<BatchJob>,
    /// Those that never ran, or whose time or size is not known.
    pub skipped: u64,
}

/// Jobs come `load` times as fast as they did.
pub fn read(path: &Path, load: f64) -> Result<Log> {
    let document = Document::read_up_to(path, MAX_FILE_BYTES)?;
    let mut log = Log { jobs: Vec::new(), skipped: 0 };
    let lines = document.text().lines().flat_map(|line| line.split('\r'));
    for (at, line) in lines.map(str::trim).enumerate() {
        if line.is_empty() || line.starts_with(';') {
            continue;
        }
        match job(line, load).with_context(|| format!("{}, line {}", document.name(), at + 1))? {
            Some(job) => log.jobs.push(job),
            None => log.skipped += 1,
        }
    }
    log.jobs.sort_by_key(|job| job.submitted);
    Ok(log)
}

fn job(line: &str, load: f64) -> Result<Option<BatchJob>> {
    let fields = Vec::from_iter(line.split_whitespace().take(FIELDS_READ));
    ensure!(
        fields.len() == FIELDS_READ,
        "a job has 18 numbers with spaces between, and this line has {}; a comment starts with `;`",
        fields.len()
    );
    // The format counts fields from 1, and writes -1 for what is not known.
    let field = |number: usize, meaning: &str| match fields[number - 1].parse::<f64>() {
        Ok(value) if value.abs() <= LARGEST_VALUE => Ok((value >= 0.0).then_some(value as u64)),
        _ => bail!(
            "field {number}, {meaning}, is {}, which is not a number up to {LARGEST_VALUE}",
            quoted(fields[number - 1])
        ),
    };
    let positive =
        |number, meaning| Ok::<_, anyhow::Error>(field(number, meaning)?.filter(|it| *it > 0));
    let (submitted, run) = (field(2, "the time of submission")?, positive(4, "the run time")?);
    let (used, asked) =
        (positive(5, "the processors used")?, positive(8, "the processors asked for")?);
    let (limit, user) = (positive(9, "the time limit")?, field(12, "the user")?);
    let (Some(submitted), Some(run), Some(nodes)) = (submitted, run, asked.or(used)) else {
        return Ok(None);
    };
    Ok(Some(BatchJob {
        submitted: Span::from_secs((submitted as f64 / load) as u64),
        user: user.map_or("unknown".to_owned(), |number| format!("user{number}")).parse()?,
        nodes,
        limit: limit.map(Span::from_secs),
        run: Span::from_secs(run.min(limit.unwrap_or(run))),
    }))
}
