//! `detfill table`.

use std::path::PathBuf;

use anyhow::Result;
use detfill::data::ratio;
use detfill::run::{Format, Row};

use super::{Global, console};

/// Print a Hint-AUC row from per-ratio summaries
///
/// The files are joined by source and ratio into one row. A ratio of the grid that they lack is interpolated.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  detfill table runs/quick/metrics/per_ratio_summary.csv
  detfill table pixels.csv networks.csv --grid 0.04 --format latex --label DetFill")]
pub struct Args {
    /// per_ratio_summary.csv files, from `detfill hauc` or from upstream
    #[arg(required = true, value_name = "SUMMARY.csv")]
    summaries: Vec<PathBuf>,
    /// The ratios to integrate over: `paper`, or a step such as 0.02
    #[arg(long, default_value = "paper", value_name = "STEP")]
    grid: String,
    /// The row's first cell [default: the run's label, else the first file's name]
    #[arg(long)]
    label: Option<String>,
    /// How to print the row
    #[arg(long, value_enum, default_value_t)]
    format: Format,
    /// Print the keys of hauc.json instead of the row
    #[arg(long, conflicts_with = "format")]
    json: bool,
}

pub fn run(args: Args, _: &Global) -> Result<()> {
    let mut row = Row::of_files(&args.summaries, &ratio::grid(&args.grid)?)?;
    row.label = args.label.unwrap_or(row.label);
    print(&row, args.format, args.json)
}

pub fn print(row: &Row, format: Format, json: bool) -> Result<()> {
    if json { console::print_json(&row.to_json()) } else { console::print(row.render(format)?) }
}
