//! `detfill eval`.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use detfill::eval::pairing::{self, Matcher, Paired, Pairing};
use detfill::eval::{self, Evaluator, Metric, Scored, SetScorer};
use detfill::fetch::Fetcher;
use serde_json::{Map, Value};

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
    /// Also compare the folders as wholes; both if none is named. With `--metrics none` they need not pair up
    #[arg(long = "set_metrics", alias = "set-metrics", num_args = 0.., ignore_case = true, value_name = "NAME")]
    set_metrics: Option<Vec<SetMetric>>,
    /// The pictures that each round of KID draws [default: 50, or the smaller folder]
    #[arg(long, requires = "set_metrics", value_name = "N")]
    kid_subset: Option<usize>,
    /// The seed of KID's draws
    #[arg(long, requires = "set_metrics", default_value_t = super::SEED)]
    seed: u64,
    /// How the folders' files are matched
    #[arg(long, default_value = "sorted")]
    pairing: Pairing,
    #[command(flatten)]
    options: Options,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum SetMetric {
    Fid,
    Kid,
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

impl Args {
    fn score_pairs(&self, global: &Global, fetcher: &Fetcher, scores: &mut Map<String, Value>) -> Result<()> {
        let (metrics, options) = (Metric::parse_list(&self.metrics)?, &self.options);
        let pictures = match self.pred.is_dir() {
            true => options.matcher(self.pairing).pair(&[&self.pred], &self.gt)?,
            false => vec![Paired { truth: self.gt.clone(), predictions: vec![self.pred.clone()] }],
        };
        let evaluator = Evaluator::new(&metrics, options.resize, global.device, fetcher)?;
        let scored = score(&evaluator, options.limited(&pictures))?;
        scores.extend(eval::named(&metrics, &scored.means()[0]));
        options.write_per_image(&scored, &[])
    }

    fn score_sets(&self, global: &Global, fetcher: &Fetcher, scores: &mut Map<String, Value>) -> Result<()> {
        let Some(wanted) = &self.set_metrics else { return Ok(()) };
        let list = |folder| pairing::pictures(folder, &|text| console::note(text));
        let (predictions, truths) = (list(&self.pred)?, list(&self.gt)?);
        let (predictions, truths) = (self.options.limited(&predictions), self.options.limited(&truths));
        let scorer = SetScorer::new(self.options.resize, global.device, fetcher)?;
        let bar = console::bar("embedding", (predictions.len() + truths.len()) as u64);
        let embed = |paths| scorer.embed(paths, |count| bar.inc(count as u64));
        let (ours, theirs) = (embed(predictions)?, embed(truths)?);
        if wanted.is_empty() || wanted.contains(&SetMetric::Fid) {
            scores.insert("fid".into(), theirs.fid(&ours)?.into());
        }
        if wanted.is_empty() || wanted.contains(&SetMetric::Kid) {
            let (mean, deviation) = theirs.kid(&ours, self.kid_subset, self.seed)?;
            scores.extend([("kid".into(), mean.into()), ("kid_std".into(), deviation.into())]);
        }
        scores.extend([("n_pred".into(), predictions.len().into()), ("n_gt".into(), truths.len().into())]);
        Ok(())
    }
}

pub fn run(args: Args, global: &Global) -> Result<()> {
    let (pred, gt, fetcher) = (&args.pred, &args.gt, super::fetch::fetcher()?);
    for path in [pred, gt] {
        ensure!(path.exists(), "{} does not exist", path.display());
    }
    ensure!(
        pred.is_dir() == gt.is_dir(),
        "give two pictures or two folders, not {} and {}",
        pred.display(),
        gt.display()
    );
    let is_unpaired = args.set_metrics.is_some() && args.metrics == ["none"];
    if args.set_metrics.is_some() {
        ensure!(pred.is_dir(), "--set_metrics compares two folders, and {} is not one", pred.display());
        ensure!(!is_unpaired || args.options.per_image.is_none(), "--per-image needs --metrics other than none");
        eval::weights::inception(&fetcher)?;
    }
    let mut scores = Map::new();
    let paired = if is_unpaired { Ok(()) } else { args.score_pairs(global, &fetcher, &mut scores) };
    let outcome = paired.and_then(|()| args.score_sets(global, &fetcher, &mut scores));
    // Scores that may have taken hours are printed even if a later step fails.
    outcome.and(if scores.is_empty() { Ok(()) } else { console::print_json(&scores) })
}
