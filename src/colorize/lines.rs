//! A drawing's lines, told from its paper.

use std::array;

use image::{GrayImage, Luma, RgbImage, RgbaImage};
use rayon::prelude::*;

use super::cells;
use crate::data::picture;

/// From this much ink on, of 255, a pixel is part of a line and stops colour.
pub const WALL: u8 = 96;

/// How many of the model's pixels wide a thin line is made. It was trained on lines of one to three.
const MODEL_LINE_WIDTH: f64 = 1.25;

/// Paper may be grey or tinted, and lines may be pale or coloured.
pub struct Lines {
    drawing: RgbImage,
    /// 0 on paper, its grain included, to 255 on a line of this drawing's usual strength.
    ink: GrayImage,
    /// For each channel, a sample's value had the paper been white.
    whitened: [[u8; 256]; 3],
}

impl Lines {
    pub fn new(drawing: RgbImage) -> Self {
        let mut ink = picture::grey(&drawing);
        let mut counts = [0; 256];
        ink.chunk_by(|a, b| a == b).for_each(|run| counts[usize::from(run[0])] += run.len());

        // The paper is the commonest tone near the lightest, which leaves out large areas of ink.
        let lightest = quantile(&counts, 0.98);
        let paper =
            (lightest * 2 / 3..=lightest).max_by_key(|&tone| counts[tone]).filter(|&tone| tone >= 96).unwrap_or(255);
        let black = quantile(&counts[..paper - 40], 0.25) as f64;
        let strength: [u8; 256] = array::from_fn(|tone| {
            let darkness = (paper as f64 - tone as f64) / (paper as f64 - black);
            ((darkness - 0.15) / 0.55 * 255.0) as u8
        });
        let of_paper =
            drawing.as_chunks::<3>().0.iter().zip(ink.iter()).filter(|(_, tone)| usize::from(**tone) == paper);
        let (count, sums) = of_paper.take(10_000).fold((0, [0; 3]), |(count, sums), (rgb, _)| {
            (count + 1, array::from_fn(|channel| sums[channel] + usize::from(rgb[channel])))
        });
        let whitened = sums.map(|sum| {
            let white = sum.checked_div(count).unwrap_or(255).max(1);
            array::from_fn(|value| (value * 255 / white).min(255) as u8)
        });
        ink.iter_mut().for_each(|tone| *tone = strength[usize::from(*tone)]);
        Self { drawing, ink, whitened }
    }

    pub fn drawing(&self) -> &RgbImage {
        &self.drawing
    }

    pub fn ink(&self) -> &GrayImage {
        &self.ink
    }

    /// The lines at the model's size. A cell is as dark as its share of ink, raised so that no line fades away.
    pub fn shrink(&self, size: u32) -> GrayImage {
        let (ink, width) = (self.ink.as_raw(), self.ink.width() as usize);
        let changes =
            |step: usize| ink.iter().zip(&ink[step..]).map(|(a, b)| u64::from(a.abs_diff(*b))).sum::<u64>() as f64;
        let area = ink.iter().map(|&ink| u64::from(ink)).sum::<u64>() as f64;
        // Long lines have twice their length of outline. Measured along the axes, that comes out 4 / pi too long.
        let outline = (changes(1) * f64::from(self.ink.width()) + changes(width) * f64::from(self.ink.height()))
            / f64::from(size);
        let line_width = 2.0 * area / (outline * std::f64::consts::FRAC_PI_4);
        let gain = (MODEL_LINE_WIDTH / line_width).max(1.0);
        cells::shrink(&self.ink, size, |rows| {
            let total: u64 = rows.iter().copied().flatten().map(|&ink| u64::from(ink)).sum();
            let darkest = rows.iter().copied().flatten().copied().max().unwrap_or(0);
            let share = total as f64 / (rows.len() * rows[0].len()) as f64;
            // Solid blacks make the mean line width large, so a hairline among them keeps half of its strength.
            Luma([255 - ((gain * share) as u8).max(darkest / 2).min(darkest)])
        })
    }

    /// A pixel of the drawing as ink of some opacity on a clear ground: what it adds, and what it lets through.
    fn unmix(&self, pixel: &[u8; 3]) -> ([u8; 3], u8) {
        let [r, g, b] = array::from_fn(|channel| self.whitened[channel][usize::from(pixel[channel])]);
        let clear = r.min(g).min(b);
        ([r - clear, g - clear, b - clear], clear)
    }

    /// The lines on a clear ground.
    pub fn layer(&self) -> RgbaImage {
        let mut layer = RgbaImage::new(self.drawing.width(), self.drawing.height());
        layer.as_chunks_mut().0.par_iter_mut().zip(self.drawing.as_chunks().0).for_each(|(out, pixel)| {
            let (added, clear) = self.unmix(pixel);
            let [r, g, b] =
                added.map(|added| (255 * u32::from(added)).checked_div(255 - u32::from(clear)).unwrap_or(0) as u8);
            *out = [r, g, b, 255 - clear];
        });
        layer
    }

    /// Lays [`Self::layer`] over a picture of the drawing's size.
    pub fn lay_over(&self, colour: &mut RgbImage) {
        colour.as_chunks_mut::<3>().0.par_iter_mut().zip(self.drawing.as_chunks().0).for_each(|(colour, pixel)| {
            let (added, clear) = self.unmix(pixel);
            *colour = array::from_fn(|at| added[at] + ((u32::from(colour[at]) * u32::from(clear) + 127) / 255) as u8);
        });
    }
}

/// The tone below which `share` of the counted pixels lie; 0 if there are none.
fn quantile(counts: &[usize], share: f64) -> usize {
    let (wanted, mut seen) = (share * counts.iter().sum::<usize>() as f64, 0);
    let reached = |&count: &usize| {
        seen += count;
        seen as f64 >= wanted
    };
    counts.iter().position(reached).unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use image::Rgb;

    use super::*;

    #[test]
    fn a_pencil_scan_on_tinted_paper_reads_as_clean_lines() {
        let scan = RgbImage::from_fn(1000, 700, |x, y| {
            let grain = [0, 0, 0, 3, 6][(x * 7 + y * y) as usize % 5];
            Rgb(if x == 500 { [120; 3] } else { [215, 205, 180] }.map(|value| value - grain))
        });
        let lines = Lines::new(scan);
        let small = lines.shrink(64);
        assert!(small.enumerate_pixels().all(|(x, _, tone)| if x == 32 { tone[0] < 30 } else { tone[0] == 255 }));
        let mut colour = RgbImage::from_pixel(1000, 700, Rgb([10, 100, 250]));
        lines.lay_over(&mut colour);
        assert_eq!(colour[(0, 0)].0, [10, 100, 250]);
        assert!(colour[(500, 0)][2] < 180);
    }
}
