//! `detfill hauc`.

use std::path::{Path, PathBuf};

use anyhow::Result;
use detfill::checkpoint::Description;
use detfill::engine::DeviceChoice;
use detfill::eval::{self, Evaluator, Metric};
use detfill::launch::{Launcher, Rank};
use detfill::run::{self, Format, Plan, Results, Row, Shard};

use super::sample::options::{DataOptions, GridOptions, ModelOptions};
use super::sample::{Job, place, progress};
use super::{Global, console, table};

/// Sample every ratio and source, score the pictures, and print the Hint-AUC row
///
/// Scores, curves and a picture grid go to OUT/metrics. Repeating a command finishes what is missing, of both the
/// sampling and the scoring.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  detfill hauc --steps 10 --out runs/quick
  detfill hauc --model scribble --data ROOT --metrics paper
  detfill hauc --results UPSTREAM_RESULTS --data ROOT --out scores")]
pub struct Args {
    /// Metric names, `paper` for the paper's seven, or `all`
    #[arg(long, value_name = "NAME", num_args = 1.., default_values_t = Metric::DEFAULT.map(|metric| metric.to_string()))]
    metrics: Vec<String>,
    /// Score these pictures instead of sampling: upstream's <index>/<ratio>/<steps>, or <source>/<ratio>
    #[arg(long, value_name = "DIR", conflicts_with_all = ["model", "sampler", "seed", "precision", "batch", "hint", "order"])]
    results: Option<PathBuf>,
    /// The run's folder [default: runs/<model>-<hint>-<order>, or runs/<results>-scores]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// How to print the row
    #[arg(long, value_enum, default_value_t)]
    format: Format,
    /// Print hauc.json instead of the row
    #[arg(long, conflicts_with = "format")]
    json: bool,
    #[command(flatten)]
    grid: GridOptions,
    #[command(flatten)]
    data: DataOptions,
    #[command(flatten)]
    model: ModelOptions,
}

pub fn run(mut args: Args, global: &Global) -> Result<()> {
    let (metrics, ratios) = (Metric::parse_list(&args.metrics)?, args.grid.ratios()?);
    Row::check_grid(&ratios)?;
    let (mut plan, results, out, job) = if let Some(folder) = &args.results {
        let results = Results::find(folder, args.model.steps)?;
        if args.data.source.is_empty() {
            args.data.source = results.sources();
        }
        let plan = args.data.plan(args.data.config()?.as_ref(), Description::default(), ratios)?;
        let plan = Plan { shard: args.model.shard.unwrap_or(Shard::WHOLE), ..plan };
        results.check(&plan)?;
        let name = folder.canonicalize()?.file_name().unwrap_or_default().to_string_lossy().into_owned();
        (plan, results, args.out.unwrap_or_else(|| Path::new("runs").join(name + "-scores")), None)
    } else {
        let (plan, job) = Job::new(&args.data, &args.model, ratios)?;
        let out = args.out.unwrap_or_else(|| job.default_out(&plan));
        (plan, Results::at(&out), out, Some(job))
    };
    let (folder, fetcher) = (out.join("metrics"), super::fetch::fetcher()?);
    Evaluator::fetch_weights(&metrics, &fetcher)?;

    // The parent of `--devices` comes here when its children have sampled and scored it all, so it needs no GPU.
    let placed = place(&mut plan, args.model.devices.as_ref(), global, job)?;
    let (device, job) = placed.unwrap_or((DeviceChoice::Cpu, None));
    if let Some(job) = job {
        job.sample(&plan, device, &out)?;
    }
    let evaluator = Evaluator::new(&metrics, eval::RESIZE, device, &fetcher)?;
    if plan.shard != Shard::WHOLE {
        run::score_share(&plan, &results, &evaluator, &folder, &mut progress("scoring"))?;
        if Rank::from_env()?.launcher != Launcher::Detfill {
            console::note("This share is scored. When all are, repeat the command as one unsharded run for the row.");
        }
        return Ok(());
    }
    let summary = run::score(&plan, &results, &evaluator, &folder, &mut progress("scoring"))?;
    let row = run::report(&plan, &results, &evaluator, &summary, &folder)?;
    console::note(format!("Scores, curves and pictures are in {}", folder.display()));
    table::print(&row, args.format, args.json)
}
