//! The two antialiased resamplers that the metrics are defined on, each exact to the last bit of its reference.

use image::RgbImage;

use super::vectorised;

/// A picture in floats: rows of red, green, blue.
#[derive(Clone, Debug)]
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

/// Scales to 0..1 and stretches to `width` x `height`, as torchvision's antialiased bilinear resize does.
pub(super) fn bilinear(picture: &RgbImage, width: usize, height: usize) -> Floats {
    let (from_width, from_height) = (picture.width() as usize, picture.height() as usize);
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
