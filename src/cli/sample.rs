//! `detfill sample`, and the sampling half of `detfill hauc`.

pub mod options;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use detfill::checkpoint::Model;
use detfill::data::Ratio;
use detfill::engine::{DeviceChoice, Precision};
use detfill::launch::{self, Devices, Rank};
use detfill::model::Sampling;
use detfill::run::{self, Colorizer, DetFill, Plan, Sampled, Shard};
use indicatif::HumanDuration;

use self::options::{DataOptions, ModelOptions};
use super::{Global, console};

/// Colour a data root's line art at given hint ratios
///
/// Pictures go to OUT/<source>/<ratio>/<id>.image.png. Repeating a command finishes what is missing.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  detfill sample --ratio 0.1
  detfill sample --model scribble --data ROOT --ratio 0.01 0.1 1 --source xdog --devices 0,1")]
pub struct Args {
    /// Hint ratios: the share of the regions that keep their hints, from 0 to 1
    #[arg(long, alias = "sample_ratio", value_name = "R", required = true, num_args = 1.., allow_negative_numbers = true)]
    ratio: Vec<Ratio>,
    /// The run's folder [default: runs/<model>-<hint>-<order>]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Print the outcome as JSON, one line for each process
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    data: DataOptions,
    #[command(flatten)]
    model: ModelOptions,
}

pub fn run(args: Args, global: &Global) -> Result<()> {
    let (mut plan, job) = Job::new(&args.data, &args.model, args.ratio)?;
    let out = args.out.unwrap_or_else(|| job.default_out(&plan));
    let Some((device, job)) = place(&mut plan, args.model.devices.as_ref(), global, job)? else { return Ok(()) };
    let sampled = job.sample(&plan, device, &out)?;
    if args.json {
        return console::print(serde_json::to_string(&sampled)?);
    }
    let sheet = sampled.contact_sheet.map_or(String::new(), |path| format!("; see {}", path.display()));
    console::print(format!("{} pictures made and {} kept in {}{sheet}", sampled.made, sampled.kept, out.display()))
}

/// A model and its settings, checked against a plan.
pub struct Job {
    model: Model,
    sampling: Sampling,
    precision: Precision,
    batch: Option<usize>,
}

impl Job {
    /// Resolves the options, and checks the model and the whole root.
    pub fn new(data: &DataOptions, options: &ModelOptions, ratios: Vec<Ratio>) -> Result<(Plan, Self)> {
        let config = data.config()?;
        let config = config.as_ref();
        let (sampling, model) = (options.sampling(config)?, options.load(config)?);
        let plan =
            Plan { shard: options.shard.unwrap_or(Shard::WHOLE), ..data.plan(config, model.description, ratios)? };
        (model.architecture.check_size(plan.size as usize, plan.size as usize))
            .with_context(|| format!("cannot use the model {}", model.name))?;
        plan.check()?;
        Ok((plan, Self { model, sampling, precision: options.precision, batch: options.batch(config) }))
    }

    pub fn default_out(&self, plan: &Plan) -> PathBuf {
        Path::new("runs").join(format!("{}-{}-{}", self.model.name, plan.hint, plan.order).replace(':', "-"))
    }

    pub fn sample(self, plan: &Plan, device: DeviceChoice, out: &Path) -> Result<Sampled> {
        let Self { model, sampling, precision, batch } = self;
        let is_built_in = model.is_built_in();
        let mut detfill = DetFill::new(model, sampling, (device, precision), plan, batch)?;
        if Rank::from_env()?.index == 0 {
            if is_built_in {
                console::note("`mini` is the small demonstration model. `--model scribble` downloads the paper's.");
            }
            console::note(format!(
                "{} on {}: {} {} steps at {} px, on {}",
                detfill.identity().name,
                plan.root.name(),
                sampling.steps(),
                sampling.sampler(),
                plan.size,
                detfill.engine().name()
            ));
        }
        run::sample(plan, &mut detfill, out, &mut progress("sampling"))
    }
}

/// Narrows `plan` to this process's share and gives its device, with `work` back.
///
/// With several `devices`, other processes do it all: `work` is freed meanwhile, and nothing is returned.
pub fn place<T>(
    plan: &mut Plan,
    devices: Option<&Devices>,
    global: &Global,
    work: T,
) -> Result<Option<(DeviceChoice, T)>> {
    let delegates = devices.is_some_and(|devices| devices.count() > 1) && Rank::from_env()?.count == 1;
    let work = (!delegates).then_some(work);
    let Some(placement) = launch::place(devices, global.device)? else { return Ok(None) };
    plan.shard = plan.shard.part(placement.rank.index, placement.rank.count);
    Ok(work.map(|work| (placement.device, work)))
}

/// Shows a count of pictures as a bar, or where no bar can be drawn, as a line a minute. Only the first process does.
pub fn progress(label: &'static str) -> impl FnMut(f64, usize) {
    const PARTS: f64 = 1000.0;
    let bar = Rank::from_env().is_ok_and(|rank| rank.index == 0).then(|| console::bar(label, 0));
    let mut noted = Instant::now();
    move |done, total| {
        let Some(bar) = &bar else { return };
        let count = format!("{} of {total}", done as usize);
        bar.set_length(total as u64 * PARTS as u64);
        bar.set_position((done * PARTS) as u64);
        if bar.is_hidden() && noted.elapsed() > Duration::from_secs(60) {
            console::note(format!("{label}: {count}, {} left", HumanDuration(bar.eta())));
            noted = Instant::now();
        }
        bar.set_message(count);
    }
}
