//! A replay's page of plots. It has no script, and loads nothing.

use creel_common::resources::Resource;
use creel_scheduler::{Comparison, USED_RESOURCES};

use super::history::{UNKNOWN, by_queue, heading};
use crate::output;

const WIDTH: f64 = 480.0;
const HEIGHT: f64 = 120.0;
const STYLE: &str = ":root { color-scheme: light dark; font: 15px system-ui, sans-serif }
body { max-width: 70rem; margin: 2rem auto; padding: 0 1rem }
section { display: grid; grid-template-columns: repeat(auto-fill, minmax(24rem, 1fr)); gap: 1rem 2rem }
figure { margin: 0 }
text { font-size: 11px; fill: currentColor }
path { fill: none; stroke: currentColor; stroke-width: 2 }
.grid { stroke-width: 1; opacity: .25 }
.happened { color: #8a8f98; stroke-width: 4 }
.replayed { color: #2a7de1 }";

pub fn page(comparison: &Comparison) -> String {
    let Comparison { from, to, .. } = *comparison;
    let mut queues = Vec::from_iter(by_queue(comparison));
    queues.rotate_right(1);
    queues.truncate(if queues.len() == 2 { 1 } else { queues.len() });
    let times = [from, to].map(output::time);
    let sections = queues.into_iter().map(|(queue, sides)| {
        let waiting = sides.map(|it| it.waiting.clone());
        let mut plots = plot("Containers waiting", &waiting, &times);
        for (at, resource) in USED_RESOURCES.iter().enumerate() {
            let (title, unit) = match resource {
                Resource::Cpu => ("CPUs in use", 1000.0),
                Resource::Memory => ("GiB of memory in use", 1024.0),
                _ => ("GPUs in use", 1000.0),
            };
            let used = sides.map(|it| Vec::from_iter(it.used[at].iter().map(|it| it / unit)));
            if used.iter().flatten().any(|amount| *amount > 0.0) {
                plots += &plot(title, &used, &times);
            }
        }
        let title = queue.map_or("All queues".to_owned(), |path| format!("Queue {}", text(path)));
        format!("<h2>{title}</h2>\n<section>\n{plots}</section>\n")
    });
    format!(
        "<!doctype html>
<html lang=\"en\">
<meta charset=\"utf-8\">
<meta name=\"viewport\" content=\"width=device-width\">
<title>Creel replay</title>
<style>\n{STYLE}\n</style>
<h1>Creel replay</h1>
<p>{}. The thick grey line is <b class=\"happened\">what happened</b>, and the thin blue one is <b class=\"replayed\">the replay</b>.
<p>{UNKNOWN}
{}",
        heading(from, to),
        String::from_iter(sections)
    )
}

fn text(name: &str) -> String {
    name.replace('&', "&amp;").replace('<', "&lt;")
}

fn plot(title: &str, sides: &[Vec<f64>; 2], [from, to]: &[String; 2]) -> String {
    let top = ceiling(sides.iter().flatten().copied().fold(0.0, f64::max));
    let lines = ["happened", "replayed"].iter().zip(sides).map(|(side, means)| {
        let step = WIDTH / means.len() as f64;
        let heights = means.iter().map(|mean| HEIGHT * (1.0 - mean / top));
        let steps = heights.enumerate().map(|(at, y)| match at {
            0 => format!("M0 {y:.1}h{step}"),
            _ => format!("V{y:.1}h{step}"),
        });
        format!(r#"<path class="{side}" d="{}"/>"#, String::from_iter(steps))
    });
    let levels = [0.0, 0.5, 1.0].map(|part| {
        let (y, value) = (HEIGHT * (1.0 - part), top * part);
        format!(
            r#"<path class="grid" d="M0 {y}h{WIDTH}"/><text x="-6" y="{y}" dy="4" text-anchor="end">{value}</text>"#
        )
    });
    let (below, view) = (HEIGHT + 18.0, format!("-52 -10 {} {}", WIDTH + 56.0, HEIGHT + 34.0));
    format!(
        r#"<figure><figcaption>{title}</figcaption><svg viewBox="{view}" role="img" aria-label="{title}">{}{}<text y="{below}">{from}</text><text x="{WIDTH}" y="{below}" text-anchor="end">{to}</text></svg></figure>
"#,
        levels.concat(),
        String::from_iter(lines)
    )
}

/// A round number that is at least `most`.
fn ceiling(most: f64) -> f64 {
    // A mean of whole numbers can be a hair above them.
    let most = (most * 0.999).max(1.0);
    let power = 10_f64.powi(most.log10() as i32);
    [1.0, 2.0, 4.0, 6.0, 8.0]
        .map(|it| it * power)
        .into_iter()
        .find(|it| *it >= most)
        .unwrap_or(10.0 * power)
}
