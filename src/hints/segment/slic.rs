//! Achanta et al., "SLIC superpixels compared to state-of-the-art superpixel methods", 2012.

use std::ops::Range;

use image::RgbImage;
use rayon::prelude::*;

use super::filters::{Colour, Gaussian, squared_distance, swapped_lab, unit};

const ROUNDS: usize = 10;

/// The parameters of SLIC. The defaults are hintauc's.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
pub struct Slic {
    /// About how many segments to make.
    pub n_segments: u32,
    /// Higher values give squarer segments.
    pub compactness: f64,
    /// The width of the blur that comes first.
    pub sigma: f64,
}

impl Default for Slic {
    fn default() -> Self {
        Self { n_segments: 290, compactness: 10.0, sigma: 1.0 }
    }
}

/// The mean row, column and colour of a cluster.
#[derive(Clone, Copy, Default)]
struct Centre {
    y: f64,
    x: f64,
    colour: Colour,
}

impl Slic {
    pub(super) fn segment(&self, picture: &RgbImage) -> Vec<u32> {
        let (width, height) = (picture.width() as usize, picture.height() as usize);
        let colours = self.features(picture);
        let [rows, columns] = grid(height, width, self.n_segments as usize);
        let along = |axis: Axis, length| (axis.start..length).step_by(axis.step).map(|at| at as f64);
        let mut centres: Vec<_> = along(rows, height)
            .flat_map(|y| along(columns, width).map(move |x| Some(Centre { y, x, ..Centre::default() })))
            .collect();
        let weight = 1.0 / (rows.step.max(columns.step) as f64).powi(2);
        let [rows, columns] = grid(height, width, centres.len());

        let mut labels = vec![0; colours.len()];
        for _ in 0..ROUNDS {
            let mut near_row = vec![Vec::new(); height];
            for (label, centre) in (0..).zip(&centres) {
                let Some(centre) = centre else { continue };
                near_row[rows.reach(centre.y, height)].iter_mut().for_each(|near| near.push((label, centre)));
            }
            labels.par_chunks_mut(width).zip(near_row).enumerate().for_each(|(y, (labels, near))| {
                let (colours, mut best) = (&colours[y * width..][..width], vec![f64::MAX; width]);
                for (label, centre) in near {
                    let dy = centre.y - y as f64;
                    for x in columns.reach(centre.x, width) {
                        let dx = centre.x - x as f64;
                        let distance = (dy * dy + dx * dx) * weight + squared_distance(&colours[x], &centre.colour);
                        if distance < best[x] {
                            (best[x], labels[x]) = (distance, label);
                        }
                    }
                }
            });
            centres = means(&labels, &colours, width, centres.len());
        }
        super::rank(connect(&labels, width, centres.len()))
    }

    /// The stretched, blurred Lab picture, on the scale at which colour is weighed against position.
    fn features(&self, picture: &RgbImage) -> Vec<Colour> {
        let (low, high) = picture.iter().fold((u8::MAX, 0), |(low, high), &byte| (low.min(byte), high.max(byte)));
        let span = if low == high { 1.0 } else { unit(high) - unit(low) };
        let mut lab = swapped_lab(picture, |byte| (unit(byte) - unit(low)) / span);
        let gaussian = Gaussian::new(self.sigma);
        lab.as_flattened_mut().iter_mut().for_each(|value| *value = gaussian.of_constant(*value));
        let mut blurred = gaussian.blur(lab.as_flattened(), picture.width() as usize, |value| value);
        blurred.as_flattened_mut().iter_mut().for_each(|value| *value *= 1.0 / self.compactness);
        blurred
    }
}

/// Evenly spaced positions along one side.
#[derive(Clone, Copy)]
struct Axis {
    start: usize,
    step: usize,
}

impl Axis {
    /// The positions within two steps of a centre.
    fn reach(self, centre: f64, length: usize) -> Range<usize> {
        let reach = 2.0 * self.step as f64;
        (centre - reach) as usize..((centre + reach + 1.0) as usize).min(length)
    }
}

/// The rows and columns of a grid of about `count` points.
fn grid(height: usize, width: usize, count: usize) -> [Axis; 2] {
    if height * width <= count {
        return [Axis { start: 0, step: 1 }; 2];
    }
    let (square, short) = (((height * width) as f64 / count as f64).sqrt(), height.min(width));
    [height, width].map(|length| {
        let spacing = match short as f64 {
            side if side >= square => square,
            side if length == short => side,
            _ => length as f64 / count as f64,
        };
        Axis { start: (spacing / 2.0) as usize, step: spacing.round_ties_even() as usize }
    })
}

/// Each cluster's centre. An emptied cluster has none.
fn means(labels: &[u32], colours: &[Colour], width: usize, clusters: usize) -> Vec<Option<Centre>> {
    let mut sums = vec![(0.0, Centre::default()); clusters];
    for (y, (labels, colours)) in labels.chunks(width).zip(colours.chunks(width)).enumerate() {
        for (x, (&label, colour)) in labels.iter().zip(colours).enumerate() {
            let (count, sum) = &mut sums[label as usize];
            *count += 1.0;
            sum.y += y as f64;
            sum.x += x as f64;
            sum.colour.iter_mut().zip(colour).for_each(|(sum, value)| *sum += value);
        }
    }
    let mean = |count: f64, sum: Centre| Centre {
        y: sum.y / count,
        x: sum.x / count,
        colour: sum.colour.map(|it| it / count),
    };
    sums.into_iter().map(|(count, sum)| (count > 0.0).then(|| mean(count, sum))).collect()
}

/// Cuts clusters into connected pieces of at most three times the mean area, and gives a piece of under half of it
/// to a neighbour.
fn connect(clusters: &[u32], width: usize, count: usize) -> Vec<u32> {
    let area = clusters.len() as f64 / count as f64;
    let (least, most) = ((0.5 * area) as usize, (3.0 * area) as usize);
    let (mut labels, mut next, mut piece) = (vec![0; clusters.len()], 1, Vec::new());
    for first in 0..clusters.len() {
        if labels[first] != 0 {
            continue;
        }
        labels[first] = next;
        piece.clear();
        piece.push(first);
        let (mut visited, mut adjacent) = (0, next);
        while visited < piece.len() && piece.len() < most {
            for near in crate::hints::sides(piece[visited], width, clusters.len()) {
                if labels[near] == 0 && clusters[near] == clusters[first] {
                    labels[near] = next;
                    piece.push(near);
                    if piece.len() >= most {
                        break;
                    }
                } else if labels[near] != 0 && labels[near] != next {
                    adjacent = labels[near];
                }
            }
            visited += 1;
        }
        if piece.len() < least {
            piece.iter().for_each(|&pixel| labels[pixel] = adjacent);
        } else {
            next += 1;
        }
    }
    labels
}
