//! Enlarging the model's colours so that they reach the full-size lines and stop there.
//!
//! Where a line crosses one of the model's pixels, that pixel is a mixture of the line and both its sides. So only the
//! clean pixels are interpolated, and the rest of the picture takes the colour that is nearest to it without crossing a
//! line. An area too small to hold a clean pixel keeps the mixture.

use image::{GrayImage, RgbImage};
use rayon::prelude::*;

use super::lines::{Lines, WALL};

/// How many of the model's pixels a clean colour travels.
const REACH: u32 = 4;

/// A model's pixel with less ink than this is clean. A wall within it gives it at least this much.
const CLEAN: u8 = WALL / 2;

/// A colour in the low three bytes and, in the high one, how far it has come. The smaller of two is the nearer.
type Paint = u32;
const STEP: Paint = 1 << 24;

/// `small` at the size of the drawing. `small_lines` is the line art that it was painted from.
pub fn guided(small: &RgbImage, small_lines: &GrayImage, lines: &Lines) -> RgbImage {
    let (ink, (width, height)) = (lines.ink(), lines.ink().dimensions());
    let far = (REACH * width.max(height).div_ceil(small.width())).min(254);
    let mut paint = interpolate(small, small_lines, ink, far);
    // A sweep down and a sweep up carry paint round one corner; a second pair carries it into hooks.
    for _ in 0..2 {
        let (paint, ink) = (&mut paint, ink.as_raw());
        sweep(paint.chunks_mut(width as usize).zip(ink.chunks(width as usize)));
        sweep(paint.chunks_mut(width as usize).zip(ink.chunks(width as usize)).rev());
    }
    let mut colour = RgbImage::new(width, height);
    for (out, paint) in colour.as_chunks_mut().0.iter_mut().zip(paint) {
        let [r, g, b, _] = paint.to_le_bytes();
        *out = [r, g, b];
    }
    colour
}

/// The two model pixels round a position, the nearer first, and the weight of the farther.
fn taps(at: usize, length: u32, cells: u32) -> ([usize; 2], f32) {
    let position = (at as f64 + 0.5) * f64::from(cells) / f64::from(length);
    let (near, offset) = (position as usize, position.fract() - 0.5);
    let far = if offset < 0.0 { near.saturating_sub(1) } else { (near + 1).min(cells as usize - 1) };
    ([near, far], offset.abs() as f32)
}

/// How little each of the model's pixels is trusted: 2 on a line, 1 beside one, where halos lie, else 0.
fn doubts(small_lines: &GrayImage) -> Vec<u8> {
    let inked = |x: u32, y: u32| small_lines.get_pixel_checked(x, y).is_some_and(|tone| 255 - tone[0] >= CLEAN);
    let doubt = |(x, y, _): (u32, u32, _)| {
        let beside = [(x.wrapping_sub(1), y), (x + 1, y), (x, y.wrapping_sub(1)), (x, y + 1)];
        if inked(x, y) { 2 } else { u8::from(beside.into_iter().any(|(x, y)| inked(x, y))) }
    };
    small_lines.enumerate_pixels().map(doubt).collect()
}

/// Bilinear colours that take nothing from a more doubtful cell. They count as having come up to `far`, by their doubt.
fn interpolate(small: &RgbImage, small_lines: &GrayImage, ink: &GrayImage, far: u32) -> Vec<Paint> {
    let (size, (width, height)) = (small.width(), ink.dimensions());
    let colours: Vec<[f32; 4]> = small.pixels().map(|rgb| [rgb[0], rgb[1], rgb[2], 1].map(f32::from)).collect();
    let doubts = doubts(small_lines);
    let columns: Vec<_> = (0..width as usize).map(|x| taps(x, width, size)).collect();
    let mut paint = vec![0; ink.len()];
    paint.par_chunks_mut(width as usize).enumerate().for_each(|(y, row)| {
        let (rows, down) = taps(y, height, size);
        let rows = rows.map(|row| row * size as usize);
        for (paint, &([near, beside], across)) in row.iter_mut().zip(&columns) {
            let cells = [rows[0] + near, rows[0] + beside, rows[1] + near, rows[1] + beside];
            let mut weights =
                [(1.0 - down) * (1.0 - across), (1.0 - down) * across, down * (1.0 - across), down * across];
            let [own, side, above, corner] = cells.map(|cell| doubts[cell]);
            // A line may pass between two cells that touch only by a corner.
            let others = [own, side, above, corner.max(side.min(above))];
            weights = std::array::from_fn(|at| if others[at] <= own { weights[at] } else { 0.0 });
            let sums: [f32; 4] =
                std::array::from_fn(|channel| (0..4).map(|at| weights[at] * colours[cells[at]][channel]).sum());
            let [r, g, b, _] = sums.map(|sum| (sum / sums[3] + 0.5) as u8);
            *paint = Paint::from_le_bytes([r, g, b, (far * u32::from(own) / 2) as u8]);
        }
    });
    paint
}

/// Carries paint from each row into the next, and both ways along it. It may pass into a line but never out of one.
fn sweep<'a>(rows: impl Iterator<Item = (&'a mut [Paint], &'a [u8])>) {
    let carry = |to: &mut Paint, to_ink: u8, from: Paint, from_ink: u8| {
        if from_ink < WALL || to_ink >= WALL {
            *to = (from + STEP).min(*to);
        }
    };
    let mut last: Option<(&[Paint], &[u8])> = None;
    for (row, ink) in rows {
        if let Some((last_row, last_ink)) = last {
            for ((to, &to_ink), (&from, &from_ink)) in row.iter_mut().zip(ink).zip(last_row.iter().zip(last_ink)) {
                carry(to, to_ink, from, from_ink);
            }
        }
        let along = (1..row.len()).map(|x| (x, x - 1));
        for (to, from) in along.clone().chain(along.rev().map(|(right, left)| (left, right))) {
            if row[to] >= STEP {
                let paint = row[from];
                carry(&mut row[to], ink[to], paint, ink[from]);
            }
        }
        last = Some((row, ink));
    }
}

#[cfg(test)]
mod tests {
    use image::Rgb;

    use super::*;

    #[test]
    fn colour_stops_at_a_hairline_and_leaves_no_halo() {
        let radius = |x: u32, y: u32| (f64::from(x) - 400.0).hypot(f64::from(y) - 310.0) as u32;
        let truth = RgbImage::from_fn(901, 633, |x, y| match radius(x, y) {
            250 => Rgb([0; 3]),
            ..250 => Rgb([220, 40, 40]),
            _ => Rgb([30, 80, 210]),
        });
        let lines = Lines::new(RgbImage::from_fn(901, 633, |x, y| Rgb([if radius(x, y) == 250 { 0 } else { 255 }; 3])));
        // The model paints its lines into its picture.
        let (small_lines, mut small) = (lines.shrink(64), crate::data::resize::nearest_centre(&truth, 64, 64));
        small
            .pixels_mut()
            .zip(small_lines.iter())
            .filter(|(_, tone)| **tone < 255)
            .for_each(|(rgb, _)| *rgb = Rgb([0; 3]));
        let mut colour = guided(&small, &small_lines, &lines);
        lines.lay_over(&mut colour);
        assert!(colour == truth);
    }
}
