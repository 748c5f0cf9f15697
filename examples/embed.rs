//! Prints the embeddings that the metrics compare, as JSON: `cargo run --release --example embed PICTURE`.

use std::path::PathBuf;

use anyhow::{Context, Result};
use detfill::data::picture::read_rgb;
use detfill::engine::DeviceChoice;
use detfill::eval::{Evaluator, Metric, RESIZE, SetScorer};
use detfill::fetch::{Fetcher, Settings};
use serde_json::json;

fn main() -> Result<()> {
    let path = PathBuf::from(std::env::args_os().nth(1).context("name a picture")?);
    let fetcher = Fetcher::new(Settings::from_env()?, |_| {});
    let metrics = [Metric::Openclip, Metric::Dino, Metric::Dreamsim];
    let evaluator = Evaluator::new(&metrics, RESIZE, DeviceChoice::Auto, &fetcher)?;
    let picture = evaluator.prepare(&read_rgb(&path)?)?;

    let cloud = SetScorer::new(RESIZE, DeviceChoice::Auto, &fetcher)?.embed(&[path], |_| {})?;
    let mut vectors = json!({"inception": cloud.features().next()});
    for metric in metrics {
        vectors[metric.name()] = json!(evaluator.embed(metric, &picture)?);
    }
    println!("{vectors}");
    Ok(())
}
