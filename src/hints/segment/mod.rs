//! The three segmenters, which give scikit-image's segments pixel for pixel.
//!
//! Their arithmetic is f64 in scikit-image's order, never fused, and uses no function of the platform's mathematics
//! library: a last bit decides which segment a pixel joins, and the segments must be the same on every machine.

mod felzenszwalb;
mod filters;
mod noise;
mod quickshift;
mod slic;

use std::ops::RangeInclusive;

use anyhow::{Result, ensure};
use image::RgbImage;

use crate::data::picture::MAX_PIXELS;

pub use felzenszwalb::Felzenszwalb;
pub use quickshift::Quickshift;
pub use slic::Slic;

/// A way to cut a picture into segments, with its parameters.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Segmenter {
    /// Graph-based merging: the paper's choice.
    Felzenszwalb(Felzenszwalb),
    /// Compact superpixels of about equal size.
    Slic(Slic),
    /// Mode seeking in colour and position.
    Quickshift(Quickshift),
}

impl Default for Segmenter {
    fn default() -> Self {
        Self::Felzenszwalb(Felzenszwalb::default())
    }
}

impl Segmenter {
    /// Refuses a parameter that is out of range, by name.
    pub fn check(&self) -> Result<()> {
        let within = |name: &str, value: f64, range: RangeInclusive<f64>| {
            ensure!(range.contains(&value), "{name} is {value}; choose from {} to {}", range.start(), range.end());
            Ok(())
        };
        match self {
            Self::Felzenszwalb(it) => {
                within("scale", it.scale, 0.001..=1e9).and(within("sigma", it.sigma, 0.0..=filters::MAX_SIGMA))
            }
            Self::Slic(it) => within("n_segments", it.n_segments.into(), 1.0..=1e6)
                .and(within("compactness", it.compactness, 0.001..=1e6))
                .and(within("sigma", it.sigma, 0.0..=filters::MAX_SIGMA)),
            Self::Quickshift(it) => within("kernel_size", it.kernel_size, 1.0..=20.0)
                .and(within("max_dist", it.max_dist, 0.0..=1e6))
                .and(within("color_ratio", it.color_ratio, 0.0..=1.0)),
        }
    }

    /// The number of each pixel's segment, in raster order. Segments are numbered from 0 without gaps.
    pub fn segment(&self, picture: &RgbImage) -> Result<Vec<u32>> {
        self.check()?;
        let (width, height) = picture.dimensions();
        ensure!(
            (1..=MAX_PIXELS).contains(&(u64::from(width) * u64::from(height))),
            "the picture is {width} x {height}; hints are made for 1 to {MAX_PIXELS} pixels, so resize it"
        );
        Ok(match self {
            Self::Felzenszwalb(it) => it.segment(picture),
            Self::Slic(it) => it.segment(picture),
            Self::Quickshift(it) => it.segment(picture),
        })
    }
}

/// Replaces each label by its rank among those present.
fn rank(mut labels: Vec<u32>) -> Vec<u32> {
    let mut ranks = vec![0; labels.iter().max().map_or(0, |&last| last as usize + 1)];
    labels.iter().for_each(|&label| ranks[label as usize] = 1);
    ranks.iter_mut().fold(0, |before, rank| before + std::mem::replace(rank, before));
    labels.iter_mut().for_each(|label| *label = ranks[*label as usize]);
    labels
}
