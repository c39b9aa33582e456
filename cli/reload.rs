//! `creel admin reload`

use anyhow::Result;
use creel_client::Client;
use creel_common::resources::Resources;
use creel_common::wire::{QueueChange, QueueShares, ReloadPreview};

use crate::output::{self, amounts, or_none, row};

#[derive(clap::Args)]
pub struct Args {
    /// Confirm that what the file drops is meant to go
    #[arg(long)]
    force: bool,
    /// Only show what the file would change now
    #[arg(long)]
    dry_run: bool,
}

pub async fn run(Args { force, dry_run }: Args, client: &Client, json: bool) -> Result<()> {
    if dry_run {
        let preview = client.preview_reload().await?;
        return if json { output::json(&preview) } else { show(preview) };
    }
    let reloaded = if force { client.force_reload().await? } else { client.reload().await? };
    if json {
        return output::json(&reloaded);
    }
    output::warnings(&reloaded.warnings);
    output::line("the configuration is reloaded")
}

fn show(ReloadPreview { settings, drops, queues, warnings }: ReloadPreview) -> Result<()> {
    output::warnings(&warnings);
    let count = output::counted(settings.len() as u64, "setting");
    output::line(format_args!("a reload would change {count}; nothing has been changed"))?;
    let settings =
        settings.into_iter().map(|it| row![it.setting, or_none(it.before), or_none(it.after)]);
    output::section(["SETTING", "NOW", "THEN"], settings)?;
    output::section(["QUEUE", "HOLDS", "SHARE", "NOW", "THEN"], queues.iter().flat_map(rows))?;
    output::section(["DROPS, SO IT NEEDS --force"], drops.into_iter().map(|it| [it]))
}

fn rows(QueueChange { path, allocated, before, after }: &QueueChange) -> Vec<[String; 5]> {
    let figures = |shares: &Option<QueueShares>| match shares {
        Some(it) => [&it.guaranteed, &it.max, &it.fair_share].map(|it: &Resources| amounts(it)),
        None => ["no such queue"; 3].map(str::to_owned),
    };
    let changes =
        ["guaranteed", "max", "fair share"].into_iter().zip(figures(before)).zip(figures(after));
    let changes = changes.filter(|((_, before), after)| before != after);
    changes
        .map(|((share, before), after)| row![path, amounts(allocated), share, before, after])
        .collect()
}
