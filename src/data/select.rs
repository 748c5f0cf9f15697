//! Which regions keep their hints.

use std::cmp::Reverse;
use std::fmt;
use std::str::FromStr;

use anyhow::{Error, Result, bail};
use image::RgbImage;
use sha2::{Digest, Sha256};

use super::Ratio;

/// The order in which regions gain their hints as the ratio grows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Order {
    /// Largest first, equal areas by ascending label (the paper's Table II).
    #[default]
    Area,
    /// By ascending label (Table III).
    Label,
    /// One permutation for each seed and picture (the seed study).
    Random(u64),
}

impl FromStr for Order {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match (text, text.strip_prefix("random:").map(str::parse)) {
            ("area", _) => Ok(Self::Area),
            ("label", _) => Ok(Self::Label),
            (_, Some(Ok(seed))) => Ok(Self::Random(seed)),
            _ => bail!("`{text}` is not a region order; use area, label or random:SEED, such as random:1"),
        }
    }
}

impl fmt::Display for Order {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Area => f.write_str("area"),
            Self::Label => f.write_str("label"),
            Self::Random(seed) => write!(f, "random:{seed}"),
        }
    }
}

/// The label that a region map's colour stands for.
pub fn label([r, g, b]: [u8; 3]) -> u32 {
    u32::from(b) * 255 * 255 + u32::from(g) * 255 + u32::from(r)
}

/// The regions of a map, numbered from 0 by ascending label.
#[derive(Clone, Debug)]
pub struct Regions {
    labels: Vec<u32>,
    areas: Vec<usize>,
    /// The region of each pixel, in raster order.
    of_pixel: Vec<u32>,
}

impl Regions {
    /// Finds the regions of a map. Areas are counted at the map's present size.
    pub fn new(map: &RgbImage) -> Self {
        let runs = || map.as_chunks::<3>().0.chunk_by(|a, b| a == b).map(|run| (label(run[0]), run.len()));
        let mut labels: Vec<u32> = runs().map(|(label, _)| label).collect();
        labels.sort_unstable();
        labels.dedup();
        let mut areas = vec![0; labels.len()];
        let mut of_pixel = Vec::with_capacity(map.len() / 3);
        for (label, length) in runs() {
            let region = labels.partition_point(|&other| other < label);
            areas[region] += length;
            of_pixel.extend(std::iter::repeat_n(region as u32, length));
        }
        Self { labels, areas, of_pixel }
    }

    /// The number of regions, the background and those without a hint included.
    pub fn count(&self) -> usize {
        self.labels.len()
    }

    /// The regions that keep their hints at `ratio`. A larger ratio keeps these and more.
    ///
    /// A random order sorts by the SHA-256 of the seed, the label and the picture's `id`; the others ignore `id`.
    pub fn select(&self, order: Order, id: &str, ratio: Ratio) -> Vec<usize> {
        let mut regions: Vec<usize> = (0..self.count()).collect();
        match order {
            Order::Area => regions.sort_by_key(|&region| Reverse(self.areas[region])),
            Order::Label => {}
            Order::Random(seed) => regions.sort_by_cached_key(|&region| -> [u8; 32] {
                let hash = Sha256::new().chain_update(seed.to_le_bytes());
                hash.chain_update(self.labels[region].to_le_bytes()).chain_update(id).finalize().into()
            }),
        }
        regions.truncate(ratio.of(self.count()));
        regions
    }

    /// For each pixel in raster order, whether it lies in one of the `kept` regions, each below [`Self::count`].
    pub fn cover(&self, kept: &[usize]) -> impl Iterator<Item = bool> + use<'_> {
        let mut is_kept = vec![false; self.count()];
        kept.iter().for_each(|&region| is_kept[region] = true);
        self.of_pixel.iter().map(move |&region| is_kept[region as usize])
    }
}

#[cfg(test)]
mod tests {
    use image::Rgb;

    use super::*;

    #[test]
    fn equal_areas_go_by_label_and_equal_labels_are_one_region() {
        let pixels = [[0, 0, 1], [9, 0, 0], [255, 0, 0], [0, 1, 0], [0, 0, 1], [3, 0, 0]];
        let regions = Regions::new(&RgbImage::from_raw(3, 2, pixels.concat()).unwrap());
        assert_eq!(regions.labels, [3, 9, 255, 65025]);
        assert_eq!(regions.select(Order::Area, "", Ratio::ALL), [2, 3, 0, 1]);
        assert_eq!(regions.select(Order::Label, "", Ratio::new(0.74).unwrap()), [0, 1]);
        assert_eq!(regions.cover(&[2, 0]).collect::<Vec<_>>(), [false, false, true, true, false, true]);
    }

    #[test]
    fn random_orders_are_nested_and_differ_by_seed_and_picture() {
        let regions = Regions::new(&RgbImage::from_fn(40, 1, |x, _| Rgb([x as u8, 0, 0])));
        let all = |seed, id| regions.select(Order::Random(seed), id, Ratio::ALL);
        assert_eq!(regions.select(Order::Random(1), "a", Ratio::new(0.25).unwrap()), all(1, "a")[..10]);
        assert!(all(1, "a") != all(2, "a") && all(1, "a") != all(1, "b"));
        // sorted(range(40), key=lambda r: hashlib.sha256(struct.pack("<QI", 1, r) + b"a").digest())[:5]
        assert_eq!(all(1, "a")[..5], [28, 5, 36, 21, 12]);
    }
}
