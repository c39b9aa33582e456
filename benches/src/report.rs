//! Prints the median of each figure. A ratio is taken within each run, and then its median.

use std::collections::BTreeSet;

use anyhow::Result;
use creel_load::median;

#[derive(Clone, Copy)]
pub enum Target {
    AtLeast(f64),
    AtMost(f64),
}

pub fn heading(runs: u32) -> Result<()> {
    let processors = std::fs::read_to_string("/proc/cpuinfo")?;
    let model =
        processors.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
    let threads = std::thread::available_parallelism()?;
    println!("{threads} x {}; medians of {runs} runs", model.map_or("CPU", |(_, name)| name));
    println!("{:<54}{:>10}{:>22}  target", "", "median", "range");
    Ok(())
}

/// The samples of one benchmark.
pub struct Section<T>(Vec<T>);

impl<T> Section<T> {
    pub fn new(title: &str, samples: Vec<T>) -> Self {
        println!("\n{title}");
        Self(samples)
    }

    pub fn figure(&self, name: &str, figure: impl Fn(&T) -> f64) {
        println!("{}", self.row(name, figure));
    }

    pub fn judge(&self, name: &str, target: Target, figure: impl Fn(&T) -> f64) {
        let middle = median(self.0.iter().map(&figure));
        let (sign, bound, is_met) = match target {
            Target::AtLeast(least) => (">=", least, middle >= least),
            Target::AtMost(most) => ("<=", most, middle <= most),
        };
        let verdict = if is_met { "met" } else { "MISSED" };
        println!("{}  {sign} {bound}, {verdict}", self.row(name, figure));
    }

    /// Prints each different remark of the runs.
    pub fn remark(&self, remark: impl Fn(&T) -> String) {
        for remark in BTreeSet::from_iter(self.0.iter().map(remark)) {
            println!("    {remark}");
        }
    }

    fn row(&self, name: &str, figure: impl Fn(&T) -> f64) -> String {
        let all = || self.0.iter().map(&figure);
        let [middle, least, most] =
            [median(all()), all().fold(f64::NAN, f64::min), all().fold(f64::NAN, f64::max)]
                .map(show);
        format!("  {name:<52}{middle:>10}{:>22}", format!("{least} to {most}"))
    }
}

fn show(figure: f64) -> String {
    let decimals = [100.0, 10.0, 1.0].into_iter().filter(|bound| figure.abs() < *bound).count();
    format!("{figure:.decimals$}")
}
