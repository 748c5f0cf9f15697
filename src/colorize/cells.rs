//! A picture divided into a square grid of cells.

use std::ops::Range;

use image::{ImageBuffer, Pixel};
use rayon::prelude::*;

/// The pixels along a side of `length` whose centres lie in one of its `cells`. Where there are more cells than pixels,
/// a cell has the pixel that its own centre lies in.
pub fn span(cell: u32, cells: u32, length: u32) -> Range<usize> {
    let (cell, cells, length) = (u64::from(cell), u64::from(cells), u64::from(length));
    let edge = |cell: u64| ((2 * cell * length + cells - 1) / (2 * cells)) as usize;
    let centre = ((2 * cell + 1) * length / (2 * cells)) as usize;
    if length < cells { centre..centre + 1 } else { edge(cell)..edge(cell + 1) }
}

/// A picture of `cells` x `cells`, each pixel of which `sum_up` makes from the rows of one cell of `picture`.
pub fn shrink<P: Pixel<Subpixel = u8> + Sync, Q: Pixel<Subpixel = u8> + Send + Sync>(
    picture: &ImageBuffer<P, Vec<u8>>,
    cells: u32,
    sum_up: impl Fn(&[&[u8]]) -> Q + Sync,
) -> ImageBuffer<Q, Vec<u8>> {
    let ((width, height), channels) = (picture.dimensions(), usize::from(P::CHANNEL_COUNT));
    let cell = |index: u32| {
        let (rows, columns) = (span(index / cells, cells, height), span(index % cells, cells, width));
        let row = |y| &picture.as_raw()[(y * width as usize + columns.start) * channels..][..columns.len() * channels];
        sum_up(&rows.map(row).collect::<Vec<_>>())
    };
    let pixels: Vec<Q> = (0..cells * cells).into_par_iter().map(cell).collect();
    ImageBuffer::from_fn(cells, cells, |x, y| pixels[(y * cells + x) as usize])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_pixel_is_in_a_cell_and_no_cell_is_empty() {
        for length in 1..300 {
            let spans: Vec<_> = (0..64).map(|cell| span(cell, 64, length)).collect();
            let mut pixels: Vec<_> = spans.iter().cloned().flatten().collect();
            assert!(spans.iter().all(|span| !span.is_empty()) && pixels.len() == length.max(64) as usize);
            pixels.dedup();
            assert_eq!(pixels, Vec::from_iter(0..length as usize));
        }
    }
}
