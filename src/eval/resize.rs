//! The two antialiased resamplers that the metrics are defined on, each exact to the last bit of its reference.

use std::ops::Range;

use image::RgbImage;

use crate::engine::vectorised;

/// A picture in floats: rows of red, green, blue.
#[derive(Clone, Debug, Default)]
pub(super) struct Floats {
    pub width: usize,
    pub height: usize,
    pub values: Vec<f32>,
}

impl Floats {
    pub fn rows(&self) -> std::slice::ChunksExact<'_, f32> {
        self.values.chunks_exact(3 * self.width)
    }
}

/// One output reads the inputs from `first` on with these weights.
struct Taps<T> {
    first: usize,
    weights: Vec<T>,
}

/// PyTorch's antialiased triangle filter, with its mix of f32 and f64: FID truncates the result, so the last bit shows.
fn triangle_taps(inputs: usize, outputs: usize) -> Vec<Taps<f32>> {
    let scale = inputs as f32 / outputs as f32;
    let reach = scale.max(1.0);
    let taps = |output: usize| {
        if inputs == outputs {
            return Taps { first: output, weights: vec![1.0] };
        }
        let centre = (f64::from(scale) * (output as f64 + 0.5)) as f32;
        let [first, end] = [centre - reach, centre + reach].map(|edge| ((f64::from(edge) + 0.5) as usize).min(inputs));
        let distance = |input: usize| ((f64::from(input as f32 - centre) + 0.5) * f64::from(1.0 / reach)) as f32;
        let raw: Vec<f32> = (first..end).map(|input| (1.0 - distance(input).abs()).max(0.0)).collect();
        let sum: f32 = raw.iter().sum();
        Taps { first, weights: raw.iter().map(|weight| weight / sum).collect() }
    };
    (0..outputs).map(taps).collect()
}

/// Scales to 0..1 and, unless `side` is 0, stretches to a square as torchvision's antialiased bilinear resize does.
pub(super) fn stretch(picture: &RgbImage, side: u32) -> Floats {
    let (from_width, from_height) = (picture.width() as usize, picture.height() as usize);
    let (width, height) = if side == 0 { (from_width, from_height) } else { (side as usize, side as usize) };
    let (across, down) = (triangle_taps(from_width, width), triangle_taps(from_height, height));
    vectorised(
        #[inline(always)]
        || {
            // A pixel is handled as four floats, the last of which is its neighbour's; hence one spare float.
            let mut line = vec![0f32; 3 * from_width + 1];
            let mut narrow = Vec::with_capacity(3 * width * from_height + 1);
            for row in picture.as_raw().chunks_exact(3 * from_width).take(from_height) {
                for (float, &byte) in line.iter_mut().zip(row) {
                    *float = f32::from(byte) / 255.0;
                }
                if from_width == width {
                    narrow.extend_from_slice(&line[..3 * width]);
                    continue;
                }
                let start = narrow.len();
                narrow.resize(start + 3 * width + 1, 0.0);
                for (x, taps) in across.iter().enumerate() {
                    let mut sum = [0f32; 4];
                    for (pixel, weight) in line[3 * taps.first..].windows(4).step_by(3).zip(&taps.weights) {
                        sum = std::array::from_fn(|c| pixel[c].mul_add(*weight, sum[c]));
                    }
                    narrow[start + 3 * x..][..4].copy_from_slice(&sum);
                }
                narrow.pop();
            }
            if from_height == height {
                return Floats { width, height, values: narrow };
            }
            let mut values = vec![0f32; 3 * width * height];
            for (sums, taps) in values.chunks_exact_mut(3 * width).zip(&down) {
                for (row, weight) in narrow.chunks_exact(3 * width).skip(taps.first).zip(&taps.weights) {
                    for (sum, value) in sums.iter_mut().zip(row) {
                        *sum = value.mul_add(*weight, *sum);
                    }
                }
            }
            Floats { width, height, values }
        },
    )
}

/// Keys' cubic convolution kernel with parameter `a`.
pub(super) fn cubic(distance: f64, a: f64) -> f64 {
    match distance.abs() {
        t if t < 1.0 => ((a + 2.0) * t - (a + 3.0)) * t * t + 1.0,
        t if t < 2.0 => (((t - 5.0) * t + 8.0) * t - 4.0) * a,
        _ => 0.0,
    }
}

/// Pillow's weights are integers with this many fractional bits.
const BITS: u32 = 22;

fn cubic_taps(inputs: usize, outputs: usize, wanted: Range<usize>) -> Vec<Taps<i32>> {
    let scale = inputs as f64 / outputs as f64;
    let stretch = scale.max(1.0);
    let taps = |output: usize| {
        let centre = scale * (output as f64 + 0.5);
        let [first, end] = [-2.0, 2.0].map(|reach| ((centre + reach * stretch + 0.5) as usize).min(inputs));
        let weight = |input: usize| cubic((input as f64 - centre + 0.5) * (1.0 / stretch), -0.5);
        let sum: f64 = (first..end).map(weight).sum();
        Taps { first, weights: (first..end).map(|i| (weight(i) / sum * f64::from(1 << BITS)).round() as i32).collect() }
    };
    wanted.map(taps).collect()
}

/// The square of `side` pixels at `corner` of the picture stretched to `size`, by Pillow's 8-bit bicubic resize.
/// Only that square is computed, so a long strip costs no more than a square picture.
pub(super) fn bicubic_crop(picture: &RgbImage, size: [usize; 2], corner: [usize; 2], side: usize) -> Vec<u8> {
    let from = [picture.width() as usize, picture.height() as usize];
    let [across, down] = [0, 1].map(|axis| cubic_taps(from[axis], size[axis], corner[axis]..corner[axis] + side));
    let (top, bottom) = (down[0].first, down[side - 1].first + down[side - 1].weights.len());
    let (half, byte) = (1 << (BITS - 1), |sum: i32| (sum >> BITS).clamp(0, 255) as u8);
    let mut narrow = Vec::with_capacity(3 * side * (bottom - top));
    for row in picture.as_raw().chunks_exact(3 * from[0]).take(bottom).skip(top) {
        for taps in &across {
            let pixels = row[3 * taps.first..].as_chunks::<3>().0.iter().zip(&taps.weights);
            let sum = pixels.fold([half; 3], |sum, (pixel, w)| [0, 1, 2].map(|c| sum[c] + i32::from(pixel[c]) * w));
            narrow.extend(sum.map(byte));
        }
    }
    let mut square = Vec::with_capacity(3 * side * side);
    for taps in &down {
        let mut sums = vec![half; 3 * side];
        for (row, weight) in narrow.chunks_exact(3 * side).skip(taps.first - top).zip(&taps.weights) {
            sums.iter_mut().zip(row).for_each(|(sum, &value)| *sum += i32::from(value) * weight);
        }
        square.extend(sums.into_iter().map(byte));
    }
    square
}
