//! A set of pixels, held in a window of the map that is just large enough.

use std::ops::{Index, IndexMut};

use super::Point;

/// Empty cells on each side: one to dilate into, and one so that every set cell has eight neighbours.
const MARGIN: usize = 2;

/// Cells are numbered in raster order within the window.
#[derive(Clone, PartialEq)]
pub struct Bitmap {
    cells: Vec<bool>,
    width: usize,
    /// The map position of the first cell inside the margin.
    corner: Point,
}

impl Bitmap {
    pub fn around(points: &[Point]) -> Self {
        let (mut top, mut left, mut bottom, mut right) = (usize::MAX, usize::MAX, 0, 0);
        for &(y, x) in points {
            (top, left, bottom, right) = (top.min(y), left.min(x), bottom.max(y), right.max(x));
        }
        let (width, height) = (right - left + 1 + 2 * MARGIN, bottom - top + 1 + 2 * MARGIN);
        let mut bitmap = Self { cells: vec![false; width * height], width, corner: (top, left) };
        points.iter().for_each(|&(y, x)| bitmap[(y - top + MARGIN) * width + x - left + MARGIN] = true);
        bitmap
    }

    /// The same window with only `cells` set.
    pub fn with(&self, cells: impl IntoIterator<Item = usize>) -> Self {
        let mut bitmap = Self { cells: vec![false; self.cells.len()], ..*self };
        cells.into_iter().for_each(|cell| bitmap[cell] = true);
        bitmap
    }

    /// The set cells, in raster order.
    pub fn cells(&self) -> impl Iterator<Item = usize> {
        self.cells.iter().enumerate().filter(|(_, set)| **set).map(|(cell, _)| cell)
    }

    /// Where a cell lies in the map. Above the map and to its left, the position wraps round to a huge one.
    pub fn point(&self, cell: usize) -> Point {
        let (y, x) = (self.corner.0 + cell / self.width, self.corner.1 + cell % self.width);
        (y.wrapping_sub(MARGIN), x.wrapping_sub(MARGIN))
    }

    /// The cell so many rows and columns away, if the window has it.
    pub fn step(&self, cell: usize, down: isize, across: isize) -> Option<usize> {
        let x = (cell % self.width).checked_add_signed(across).filter(|&x| x < self.width)?;
        Some((cell / self.width).checked_add_signed(down)? * self.width + x).filter(|&cell| cell < self.cells.len())
    }

    /// A cell's neighbours, clockwise from the top left, so that the even ones are the diagonal ones.
    pub fn neighbours(&self, cell: usize) -> [usize; 8] {
        let (up, down) = (cell - self.width, cell + self.width);
        [up - 1, up, up + 1, cell + 1, down + 1, down, down - 1, cell - 1]
    }

    /// Which of the neighbours are set, the first in the lowest bit.
    pub fn ring(&self, cell: usize) -> u8 {
        self.neighbours(cell).iter().rfold(0, |ring, &near| ring << 1 | u8::from(self[near]))
    }

    /// The set neighbours in raster order, with their distances. A diagonal that merely cuts a corner is no link.
    pub fn links(&self, cell: usize) -> impl Iterator<Item = (usize, f64)> {
        let (neighbours, ring) = (self.neighbours(cell), self.ring(cell));
        let linked = ring & !((ring.rotate_left(1) | ring.rotate_right(1)) & 0b0101_0101);
        let lengths = [std::f64::consts::SQRT_2, 1.0];
        [0, 1, 2, 7, 3, 6, 5, 4]
            .into_iter()
            .filter(move |at| linked >> at & 1 == 1)
            .map(move |at| (neighbours[at], lengths[at % 2]))
    }

    /// The 8-connected parts in order of their first cells, each in raster order.
    pub fn parts(&self) -> Vec<Vec<usize>> {
        let mut left = self.clone();
        let flood = |first: usize| {
            let (mut part, mut visited) = (std::mem::take(&mut left[first]).then(|| vec![first])?, 0);
            while let Some(&cell) = part.get(visited) {
                part.extend(self.neighbours(cell).into_iter().filter(|&near| std::mem::take(&mut left[near])));
                visited += 1;
            }
            part.sort_unstable();
            Some(part)
        };
        self.cells().filter_map(flood).collect()
    }
}

impl Index<usize> for Bitmap {
    type Output = bool;

    fn index(&self, cell: usize) -> &bool {
        &self.cells[cell]
    }
}

impl IndexMut<usize> for Bitmap {
    fn index_mut(&mut self, cell: usize) -> &mut bool {
        &mut self.cells[cell]
    }
}

/// The number of unbroken runs of set neighbours round a ring; 0 for a full one.
pub fn runs(ring: u8) -> u32 {
    (ring & !ring.rotate_left(1)).count_ones()
}
