//! `detfill check`.

mod network;

use anyhow::{Result, ensure};
use candle_core::{Device, Tensor};
use detfill::engine::{Agreement, Engine, Precision, Scope, relative_error};
use detfill::launch::{self, Team};
use detfill::model::Architecture;
use serde::Serialize;

use self::network::Subject;
use super::console;

/// How much more than one operator's error is allowed in a whole network, where some sixty operators follow each other.
const DEPTH: f64 = 5.0;

/// Check a device's arithmetic against the slow, plain implementation, or time it
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  detfill check\n  detfill check --device cuda --precision fast --speed")]
pub struct Args {
    /// Only this precision [default: each]
    #[arg(long)]
    precision: Option<Precision>,
    /// Time a sampling pass and a training step (L1 loss and Adam) instead
    #[arg(long)]
    speed: bool,
    /// The width of the network, which otherwise is the paper's [default: 32; with --speed, 96]
    #[arg(long, value_name = "N")]
    channels: Option<usize>,
    /// The side of its pictures [default: 16; with --speed, 256]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(16..))]
    size: Option<u16>,
    /// The pictures of a batch [default: 3; with --speed, 1]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=256))]
    batch: Option<u16>,
    /// Print every result as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Finding {
    precision: String,
    group: &'static str,
    what: String,
    error: f64,
    bound: f64,
}

#[derive(Serialize)]
struct Timing {
    precision: Precision,
    pass_s: f64,
    training_step_s: f64,
}

pub fn run(args: Args, global: &super::Global) -> Result<()> {
    let (channels, size, batch) = if args.speed { (96, 256, 1) } else { (32, 16, 3) };
    let architecture = Architecture::new(args.channels.unwrap_or(channels), vec![1, 4, 8], 2)?;
    let precisions = args.precision.map_or(vec![Precision::Exact, Precision::Fast], |one| vec![one]);
    let open = |precision| Ok((precision, Engine::open(global.device, precision)?));
    let engines = precisions.into_iter().map(open).collect::<Result<Vec<_>>>()?;
    let subject =
        Subject::new(architecture, args.size.map_or(size, usize::from), args.batch.map_or(batch, usize::from))?;
    let (device, name) = (engines[0].1.device().clone(), engines[0].1.name());
    console::note(format!("{name}: {subject}"));
    if args.speed {
        return time(&engines, &subject, args.json);
    }

    let mut engines: Vec<_> = engines.into_iter().map(|(kind, engine)| (kind.to_string(), engine)).collect();
    if device.is_cuda() && args.precision.is_none() {
        engines.push(("metrics".into(), Engine::open_full_precision(global.device)?));
    }
    let (plain, mut findings) = (subject.differentiate(&Engine::plain(Device::Cpu))?, Vec::new());
    for (precision, engine) in engines {
        let bound = engine.error_bound();
        for (group, bound, agreements) in [
            ("operators", bound, engine.compare_with_twins(Scope::Forward)?),
            ("their gradients", bound, engine.compare_with_twins(Scope::Backward)?),
            ("whole network", DEPTH * bound, subject.compare(&engine, &plain)?),
            ("same bits", 0.0, subject.repeat(&engine)?),
        ] {
            let finding =
                |Agreement { what, error }| Finding { precision: precision.clone(), group, what, error, bound };
            findings.extend(agreements.into_iter().map(finding));
        }
    }
    findings.push(sum_over_one_rank(&device)?);
    report(&findings, args.json)?;
    let faults = findings.iter().filter(|finding| finding.error > finding.bound).count();
    ensure!(faults == 0, "{faults} of {} results on the {name} are wrong; please report this", findings.len());
    Ok(())
}

/// Shows that the library which sums gradients over the ranks starts, and leaves a lone rank's values alone.
fn sum_over_one_rank(device: &Device) -> Result<Finding> {
    let (team, expected) = (Team::alone(), Tensor::arange(0f32, 1000.0, &Device::Cpu)?);
    let (mut collective, values) = (launch::collective(&team, device)?, expected.copy()?.to_device(device)?);
    collective.start_sum(&values.narrow(0, 3, 900)?)?;
    collective.finish()?;
    let (what, error) = (collective.name().to_owned(), relative_error(&values, &expected)?);
    collective.close()?;
    Ok(Finding { precision: what.clone(), group: "one rank", what, error, bound: 0.0 })
}

/// Prints the worst result of each group, or as JSON all of them.
fn report(findings: &[Finding], json: bool) -> Result<()> {
    if json {
        return console::print_json(&findings);
    }
    for group in findings.chunk_by(|a, b| a.group == b.group) {
        let worst = group.iter().max_by(|a, b| a.error.total_cmp(&b.error)).expect("no group is empty");
        let (Finding { precision, group, what, error, bound }, count) = (worst, group.len());
        let verdict = if error > bound { "WRONG" } else { "ok" };
        let detail =
            if *error > 0.0 { format!(", worst {error:.1e} of {bound:.0e} allowed ({what})") } else { String::new() };
        console::print(format!("{verdict:5} {precision:7} {group:15} {count:3} results{detail}"))?;
    }
    Ok(())
}

fn time(engines: &[(Precision, Engine)], subject: &Subject, json: bool) -> Result<()> {
    let mut timings = Vec::new();
    for (precision, engine) in engines {
        let (pass_s, training_step_s) = (subject.time_pass(engine)?, subject.time_training(engine)?);
        if !json {
            let [pass, step] = [pass_s, training_step_s].map(|seconds| seconds * 1e3);
            console::print(format!("{precision}: {pass:.2} ms a sampling pass, {step:.2} ms a training step"))?;
        }
        timings.push(Timing { precision: *precision, pass_s, training_step_s });
    }
    if json { console::print_json(&timings) } else { Ok(()) }
}
