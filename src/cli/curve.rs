//! `detfill curve`.

use std::path::{self, PathBuf};

use anyhow::Result;
use detfill::data::picture;
use detfill::eval::pairing::{Pairing, file_name};
use detfill::eval::{self, Curve, Evaluator, Grid, Metric, plot};
use detfill::files;
use serde_json::json;

use super::eval::{METRICS, Options, score};
use super::{Global, console};

/// Hint-AUC of any colorizer, from one folder of its pictures for each hint ratio; prints JSON
#[derive(clap::Args)]
#[command(after_help = "Example:\n  detfill curve predictions/ originals/ --metrics mse psnr ssim --plot curves.png")]
pub struct Args {
    /// The folder that holds 0.00/, 0.01/, ... 1.00/, or 0%/, 1%/, ... 100%/
    pred_root: PathBuf,
    /// The folder of ground truths
    gt: PathBuf,
    #[arg(long, num_args = 1.., default_value = "paper", value_name = "NAME", help = METRICS)]
    metrics: Vec<String>,
    /// How the folders' files are matched
    #[arg(long, default_value = "name")]
    pairing: Pairing,
    /// Score the ratio folders on disk, whatever a manifest.json beside them says
    #[arg(long, alias = "ignore_manifest")]
    ignore_manifest: bool,
    #[command(flatten)]
    options: Options,
    /// Also write the result, with the names of the pictures, to this file
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Draw the curves into this PNG file
    #[arg(long, value_name = "FILE")]
    plot: Option<PathBuf>,
}

pub fn run(args: Args, global: &Global) -> Result<()> {
    let (metrics, options) = (Metric::parse_list(&args.metrics)?, &args.options);
    let is_png = |path: &PathBuf| path.extension().is_none_or(|extension| extension.eq_ignore_ascii_case("png"));
    anyhow::ensure!(args.plot.as_ref().is_none_or(is_png), "--plot writes PNG; end its name with .png");
    let Grid { ratios, pictures, run } =
        Grid::find(&args.pred_root, &args.gt, args.ignore_manifest, &options.matcher(args.pairing))?;
    if ratios.first() != Some(&0.0) || ratios.last() != Some(&1.0) {
        console::note(format!("the ratios {ratios:?} do not span 0 to 1, so this area is not comparable with others"));
    }
    let mut protocol = eval::protocol(&metrics, options.resize, &ratios);
    protocol.insert("pairing".into(), if run.is_some() { json!("manifest") } else { json!(args.pairing) });
    protocol.insert("allow_missing".into(), json!(options.allow_missing));
    protocol.insert("pred_root".into(), json!(path::absolute(&args.pred_root)?.to_string_lossy()));
    protocol.extend(run.map(|run| ("run".into(), run.into())));

    let evaluator = Evaluator::new(&metrics, options.resize, global.device, &super::fetch::fetcher()?)?;
    let pictures = options.limited(&pictures);
    let scored = score(&evaluator, pictures)?;
    let curve = Curve { label: String::new(), ratios, means: scored.means() };
    let mut report = curve.report(&metrics, pictures.len(), protocol)?;
    // The scores are printed even if a file cannot be written.
    let printed = console::print_json(&report);
    options.write_per_image(&scored, &curve.ratios)?;
    if let Some(path) = &args.json {
        report["images"] = pictures.iter().map(|pair| file_name(&pair.predictions[0])).collect();
        files::write_json(path, &report)?;
    }
    if let Some(path) = &args.plot {
        picture::write_png(path, &plot::curves(&metrics, &[curve])?)?;
    }
    printed
}
