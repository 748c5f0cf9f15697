//! `detfill eval`.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use detfill::eval::pairing::{Matcher, Paired, Pairing};
use detfill::eval::{self, Evaluator, Metric, Scored};

use super::{Global, console};

/// Score a picture or a folder of pictures against the ground truth; prints the mean scores as JSON
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  detfill eval predictions/ originals/ --metrics mse psnr ssim lpips --per-image scores.csv"
)]
pub struct Args {
    /// The prediction: a picture or a folder
    pred: PathBuf,
    /// The ground truth: a picture or a folder
    gt: PathBuf,
    #[arg(long, num_args = 1.., default_values = ["mse", "psnr", "ssim"], value_name = "NAME", help = METRICS)]
    metrics: Vec<String>,
    /// How the folders' files are matched
    #[arg(long, default_value = "sorted")]
    pairing: Pairing,
    #[command(flatten)]
    options: Options,
}

pub const METRICS: &str = "Any of mse, psnr, ssim, lpips, openclip, dino, dreamsim (together: paper), mae, ms_ssim, \
                           deltae, lpips_vgg and dists (with those: all)";

/// What `eval` and `curve` share.
#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// Score the pictures that have every partner, instead of stopping
    #[arg(long, alias = "allow_missing")]
    pub allow_missing: bool,
    /// Stretch pictures to this side first; 0 leaves them as they are. openclip, dino and dreamsim have their own
    #[arg(long, default_value_t = eval::RESIZE, value_name = "PIXELS")]
    pub resize: u32,
    /// Score only the first N pictures; 0 is all
    #[arg(long, default_value_t = 0, value_name = "N")]
    limit: usize,
    /// Write the scores of each prediction to this CSV file
    #[arg(long, alias = "per_image", value_name = "FILE")]
    per_image: Option<PathBuf>,
}

impl Options {
    pub fn matcher(&self, pairing: Pairing) -> Matcher<'static> {
        Matcher { pairing, allow_missing: self.allow_missing, note: &|text| console::note(text) }
    }

    pub fn limited<'a, T>(&self, pictures: &'a [T]) -> &'a [T] {
        pictures.get(..self.limit).filter(|_| self.limit > 0).unwrap_or(pictures)
    }

    pub fn write_per_image(&self, scored: &Scored, ratios: &[f64]) -> Result<()> {
        self.per_image.as_ref().map_or(Ok(()), |path| scored.write_csv(path, ratios))
    }
}

pub fn score<'a>(evaluator: &'a Evaluator, pictures: &'a [Paired]) -> Result<Scored<'a>> {
    let bar = console::bar("scoring", pictures.len() as u64);
    evaluator.score_files(pictures, || bar.inc(1))
}

fn pairs(args: &Args) -> Result<Vec<Paired>> {
    let (pred, gt): (&Path, &Path) = (&args.pred, &args.gt);
    for path in [pred, gt] {
        ensure!(path.exists(), "{} does not exist", path.display());
    }
    ensure!(
        pred.is_dir() == gt.is_dir(),
        "give two pictures or two folders, not {} and {}",
        pred.display(),
        gt.display()
    );
    match pred.is_dir() {
        true => args.options.matcher(args.pairing).pair(&[pred], gt),
        false => Ok(vec![Paired { truth: gt.into(), predictions: vec![pred.into()] }]),
    }
}

pub fn run(args: Args, global: &Global) -> Result<()> {
    let (metrics, options) = (Metric::parse_list(&args.metrics)?, &args.options);
    let pictures = pairs(&args)?;
    let evaluator = Evaluator::new(&metrics, options.resize, global.device, &super::fetch::fetcher()?)?;
    let scored = score(&evaluator, options.limited(&pictures))?;
    // The scores are printed even if a file cannot be written.
    options.write_per_image(&scored, &[]).and(console::print_json(&eval::named(&metrics, &scored.means()[0])))
}
