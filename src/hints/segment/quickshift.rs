//! Vedaldi and Soatto, "Quick shift and kernel methods for mode seeking", 2008.

use std::ops::Range;

use image::RgbImage;
use rayon::prelude::*;

use super::filters::{Colour, squared_distance, swapped_lab, unit};
use super::noise::Normals;

/// The parameters of quickshift. The defaults are hintauc's.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
pub struct Quickshift {
    /// The width of the kernel that estimates density. Higher values give fewer segments.
    pub kernel_size: f64,
    /// Pixels farther apart than this are not linked.
    pub max_dist: f64,
    /// The weight of colour against position, from 0 to 1. scikit-image calls it `ratio`.
    pub color_ratio: f64,
}

impl Default for Quickshift {
    fn default() -> Self {
        Self { kernel_size: 3.0, max_dist: 6.0, color_ratio: 0.5 }
    }
}

impl Quickshift {
    pub(super) fn segment(&self, picture: &RgbImage) -> Vec<u32> {
        let (width, height) = (picture.width() as usize, picture.height() as usize);
        let mut colours = swapped_lab(picture, unit);
        colours.as_flattened_mut().iter_mut().for_each(|value| *value *= self.color_ratio);
        let reach = (3.0 * self.kernel_size).ceil() as usize;
        let densities = self.densities(&colours, width, reach);

        // A parent beyond `max_dist` would be cut off again, so none is looked for there.
        let reach = reach.min(self.max_dist as usize);
        let parent = |pixel: usize| {
            let (y, x) = (pixel / width, pixel % width);
            let (mut least, mut parent) = (f64::MAX, pixel);
            for row in around(y, reach, height) {
                for column in around(x, reach, width) {
                    let other = row * width + column;
                    if densities[other] > densities[pixel] {
                        let distance =
                            squared_distance(&colours[pixel], &colours[other]) + gap(y, row) + gap(x, column);
                        if distance < least {
                            (least, parent) = (distance, other);
                        }
                    }
                }
            }
            (if least.sqrt() > self.max_dist { pixel } else { parent }) as u32
        };
        let mut parents: Vec<u32> = (0..colours.len()).into_par_iter().map(parent).collect();
        for pixel in 0..parents.len() {
            while parents[parents[pixel] as usize] != parents[pixel] {
                parents[pixel] = parents[parents[pixel] as usize];
            }
        }
        super::rank(parents)
    }

    /// The kernel density at each pixel. A whole row takes each offset in turn, so that the loop runs in SIMD lanes
    /// while every pixel still adds its window in raster order.
    fn densities(&self, colours: &[Colour], width: usize, reach: usize) -> Vec<f64> {
        let (height, falloff) = (colours.len() / width, -0.5 / (self.kernel_size * self.kernel_size));
        let mut normals = Normals::new();
        let mut densities: Vec<f64> = colours.iter().map(|_| 1e-5 * normals.draw()).collect();
        densities.par_chunks_mut(width).enumerate().for_each(|(y, densities)| {
            for row in around(y, reach, height) {
                for shift in 0..=2 * reach {
                    let (own, other) = (reach.saturating_sub(shift), shift.saturating_sub(reach));
                    if own + other >= width {
                        continue;
                    }
                    let pairs = colours[y * width..][own..width].iter().zip(&colours[row * width..][other..width]);
                    let (down, across) = (gap(y, row), gap(own, other));
                    for (density, (a, b)) in densities[own..].iter_mut().zip(pairs) {
                        *density += exp((squared_distance(a, b) + down + across) * falloff);
                    }
                }
            }
        });
        densities
    }
}

fn around(centre: usize, reach: usize, length: usize) -> Range<usize> {
    centre.saturating_sub(reach)..(centre + reach + 1).min(length)
}

/// The squared distance of two positions.
fn gap(a: usize, b: usize) -> f64 {
    (a.abs_diff(b) * a.abs_diff(b)) as f64
}

/// `e^x` for `x <= 0` to within 1e-15, without a branch or a call. The noise that breaks ties is 1e-5.
fn exp(x: f64) -> f64 {
    // Adding this leaves the nearest whole number in the low bits.
    const ROUND: f64 = (3u64 << 51) as f64;
    const FACTORIALS: [f64; 13] =
        [479001600., 39916800., 3628800., 362880., 40320., 5040., 720., 120., 24., 6., 2., 1., 1.];
    let x = if x > -100.0 { x } else { -100.0 };
    let octaves = x * std::f64::consts::LOG2_E + ROUND;
    let rest = x - (octaves - ROUND) * std::f64::consts::LN_2;
    let series = FACTORIALS.iter().fold(0.0, |sum, factorial| sum * rest + 1.0 / factorial);
    f64::from_bits(series.to_bits().wrapping_add(octaves.to_bits() << 52))
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_quick_exponential_keeps_its_bound() {
        for x in (0..200_000).map(|step| f64::from(step) * -0.00173) {
            assert!((super::exp(x) - libm::exp(x)).abs() < 1e-15, "at {x}");
        }
    }
}
