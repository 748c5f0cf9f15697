//! A sheet of a few pictures, coloured by the model in training.

use anyhow::Result;
use image::RgbImage;

use super::Plan;
use crate::data::{Ratio, sheet, to_picture};
use crate::model::{Sampling, UNet};

/// One row for each.
const RATIOS: [f64; 4] = [0.03, 0.1, 0.5, 1.0];
/// Enough to judge a model by, and few enough not to slow its training.
const MAX_STEPS: usize = 10;

/// The first validation pictures, or else training pictures, with the same hints and noise every time.
pub fn sheet(plan: &Plan, network: &UNet, step: u64) -> Result<RgbImage> {
    let samples = if plan.validation.items.is_empty() { &plan.training } else { &plan.validation };
    let (root, size) = (&samples.root, samples.size);
    let sampling = Sampling::new(None, plan.config.sample_steps.min(MAX_STEPS), plan.seed)?;
    let (mut ids, mut conditions, mut rows) = (Vec::new(), Vec::new(), Vec::new());
    for ((item, ratio), &source) in samples.items.iter().zip(RATIOS).zip(samples.sources.iter().cycle()) {
        let maps = root.hint_maps(item, samples.hint, size)?;
        let kept = maps.regions.select(plan.config.data.order, item.id(), Ratio::new(ratio)?);
        let inputs = maps.inputs(root.line_art(item, source, size)?, &kept);
        ids.push(item.id());
        conditions.push(inputs.condition()?);
        rows.push((format!("{}\n{source}, {ratio}", item.id()), vec![inputs.preview(), root.colour(item, size)?]));
    }
    let results = sampling.sample(network, &candle_core::Tensor::stack(&conditions, 0)?, &ids, &mut |_| ())?;
    for (index, (_, pictures)) in rows.iter_mut().enumerate() {
        pictures.insert(1, to_picture(&results.get(index)?)?);
    }
    Ok(sheet::grid(&format!("step {step}"), &["hints", "result", "truth"], &rows, size.max(128)))
}
