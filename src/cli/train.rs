//! `detfill train`.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use anyhow::Result;
use detfill::config::Config;
use detfill::engine::{Engine, Precision};
use detfill::launch::{self, Devices, Placement};
use detfill::train::{self, Controls, Event, Options, Plan, Progress};
use indicatif::{DecimalBytes, HumanDuration};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

use super::console;

/// How often progress is written where there is no terminal, as in a batch job's log.
const LINE_INTERVAL: Duration = Duration::from_secs(30);

/// Train or fine-tune a model, on one device or many; repeating the command resumes
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  detfill train --config tiny\n  \
    detfill train --config scribble_illust --data my-root --devices 0,1 --set training.accumulate_grad_batches=10")]
pub struct Args {
    /// A YAML file of upstream's schema, or a built-in config such as tiny or scribble_illust
    #[arg(short, long, value_name = "FILE|NAME")]
    config: PathBuf,
    /// Change a key of the config, such as training.n_epochs=10
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
    /// A flat or split data root [default: the config's, else the built-in examples]
    #[arg(long, value_name = "ROOT")]
    data: Option<PathBuf>,
    /// The folder of train.txt and valid.txt [default: the root]
    #[arg(long, value_name = "DIR")]
    lists: Option<PathBuf>,
    /// The run's folder [default: runs/train-NAME]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Stop after this many micro-batches of each rank, in place of the config's limits
    #[arg(long, alias = "max_steps", value_name = "N", value_parser = clap::value_parser!(u64).range(1..=1 << 40))]
    max_steps: Option<u64>,
    /// Start from this model's weights and architecture: a file, `mini`, a released name or hf://owner/repo/file
    #[arg(long, value_name = "MODEL")]
    init: Option<String>,
    /// The seed of the first weights, the order, the hints and the noise
    #[arg(long, default_value_t = super::SEED)]
    seed: u64,
    /// The number format of the products; weights and sums stay 32-bit
    #[arg(long, default_value = "exact")]
    precision: Precision,
    /// Train on these GPUs, one process each
    #[arg(long, value_name = "0,1,..")]
    devices: Option<Devices>,
    /// Check everything and print the settings, the data's size and the memory needed, without training
    #[arg(long)]
    dry_run: bool,
    /// Print the outcome as JSON
    #[arg(long, conflicts_with = "dry_run")]
    json: bool,
}

pub fn run(args: Args, global: &super::Global) -> Result<()> {
    let Args { config, set, data, lists, out, max_steps, init, seed, precision, devices, dry_run, json } = args;
    let (config, fetcher) = (Config::load(&config, &set)?, super::fetch::fetcher()?);
    let options = Options { data, lists, out, max_steps, init, seed };
    if dry_run {
        let mut plan = Plan::new(config, options, launch::Rank::ALONE, &fetcher)?;
        plan.rank.count = devices.map_or(launch::Rank::from_env()?.count, |devices| devices.count());
        let comments = summary(&plan).map(|line| format!("# {}\n", line.replace('\n', " ")));
        return console::print(comments.concat() + plan.config.to_yaml()?.trim_end());
    }
    let Some(Placement { rank, device }) = launch::place(devices.as_ref(), global.device)? else { return Ok(()) };
    let plan = Plan::new(config, options, rank, &fetcher)?;
    let engine = Engine::open(device, precision)?;
    if rank.index == 0 {
        summary(&plan).into_iter().chain([format!("device: {}, {precision}", engine.name())]).for_each(console::note);
    }

    let (stop, signal, interrupted) = (Arc::<AtomicBool>::default(), Arc::<AtomicUsize>::default(), Arc::default());
    // A second Ctrl-C ends the process at once.
    flag::register_conditional_default(SIGINT, Arc::clone(&interrupted))?;
    flag::register(SIGINT, interrupted)?;
    for number in [SIGINT, SIGTERM] {
        flag::register_usize(number, signal.clone(), number as usize)?;
        flag::register(number, stop.clone())?;
    }
    let mut report = reporter(plan.steps());
    let outcome = train::run(plan, &engine, &fetcher, Controls { report: &mut report, stop: &stop, on_loss })?;
    drop(report);
    if rank.index > 0 {
        return Ok(());
    }
    if !outcome.finished {
        console::note(format!("stopped and saved after step {}; repeat the command to go on", outcome.step));
    }
    if json { console::print_json(&outcome) } else { console::print(outcome.model.display()) }?;
    if !outcome.finished && rank.count == 1 {
        // Ending by the signal keeps a script from going on as if the model were done.
        signal_hook::low_level::emulate_default_handler(signal.load(Ordering::Relaxed) as i32)?;
    }
    Ok(())
}

/// This thread may be the only one that is not waiting for the dead rank.
fn on_loss(rank: usize) {
    // The first exit makes a launcher kill all ranks, so the one that failed gets time to say why.
    std::thread::sleep(Duration::from_secs(2));
    console::note(format!("error: rank {rank} is gone; repeat the command to resume from the last checkpoint"));
    std::process::exit(1)
}

fn summary(plan: &Plan) -> [String; 4] {
    let ((training, validation), (device, cache)) = (plan.pictures(), plan.memory());
    let start = plan.init.as_ref().map_or("random weights", |model| &model.name);
    let validation = if validation > 0 {
        format!("{validation} to validate on")
    } else {
        "no validation split, so no validation".into()
    };
    let [device, cache] = [device, cache].map(|bytes| DecimalBytes(bytes as u64));
    [
        format!("model: {}, {} parameters, from {start}", plan.architecture, plan.architecture.parameter_count()),
        format!("data: {}, {} to train on, {validation}", plan.root().name(), pictures(training as u64)),
        format!(
            "run: to step {} in {}, with updates of {}",
            plan.steps(),
            plan.out.display(),
            pictures(plan.pictures_per_update())
        ),
        format!("memory: about {device} on each device, and {cache} of decoded pictures"),
    ]
}

fn pictures(count: u64) -> String {
    format!("{count} picture{}", if count == 1 { "" } else { "s" })
}

/// Shows a run's events: a bar on a terminal, else a line now and then.
fn reporter(steps: u64) -> impl FnMut(Event) {
    let (mut bar, mut smooth, mut last_line) = (None::<indicatif::ProgressBar>, None::<f64>, Instant::now());
    move |event| match (event, &bar) {
        (Event::Note(text), Some(bar)) => bar.suspend(|| console::note(text)),
        (Event::Note(text), None) => console::note(text),
        (Event::Updated(Progress { step, epoch, loss, rate, pictures_per_second }), _) => {
            let bar = bar.get_or_insert_with(|| {
                let bar = console::bar("training", steps).with_position(step);
                bar.reset_eta();
                bar
            });
            let loss = *smooth.insert(smooth.map_or(loss.total, |old| 0.95 * old + 0.05 * loss.total));
            bar.set_position(step);
            bar.set_message(format!(
                "epoch {epoch:.1}, loss {loss:.4}, rate {rate:.1e}, {pictures_per_second:.2} pictures/s"
            ));
            if bar.is_hidden() && last_line.elapsed() > LINE_INTERVAL {
                last_line = Instant::now();
                console::note(format!("step {step} of {steps}: {} ({} left)", bar.message(), HumanDuration(bar.eta())));
            }
        }
    }
}
