//! The one inner product of every operator: 8 rows by 32 columns, summed in registers in a fixed order.
//!
//! In the 16-bit form, each vector along the summed axis is scaled to a length of [`LENGTH`] and rounded, and a word
//! holds two of its elements. By the Cauchy-Schwarz inequality no 32-bit sum can then overflow.

use super::vector::{LANES, Line, ROUNDER, Vector, prefetch};

/// The rows of one product.
pub const ROWS: usize = 8;
/// Sixteen steps of the left operand: one line a row.
pub type Block = [Line; ROWS];
/// One step of the right operand: 32 columns.
pub type Pair = [Line; 2];

/// The L2 norm of a vector of i16.
pub const LENGTH: f32 = 32_000.0;

/// What a vector with this sum of squares is divided by before rounding.
#[inline(always)]
pub fn quantum(sum_of_squares: f32) -> f32 {
    // Squares below the floor may have underflowed, which would make the vector seem shorter than it is.
    (sum_of_squares + 1e-30).sqrt() / LENGTH
}

/// Two vectors, times `scale` and rounded, as one vector of i16 pairs.
#[inline(always)]
pub fn quantise<V: Vector>(low: &Line, high: &Line, scale: V) -> Line {
    let rounder = V::splat(ROUNDER);
    V::load(low).mul_add(scale, rounder).pair_with(V::load(high).mul_add(scale, rounder)).line()
}

/// Memory that a later product will read, to be fetched during this one.
#[derive(Clone, Copy)]
pub struct Ahead {
    /// As many blocks as this product has.
    pub left: *const Block,
    /// Its share of the next right operand: where that starts, and its bytes for each step.
    pub right: (*const u8, usize),
}

/// `left * right`. `store` receives the row, which half of the columns, and their sums: i32 if `PAIRS`.
#[inline(always)]
pub fn multiply<V: Vector, const PAIRS: bool>(
    left: &[Block],
    right: &[Pair],
    ahead: Option<Ahead>,
    store: impl FnMut(usize, usize, V),
) {
    let right = &right.as_chunks::<LANES>().0[..left.len()];
    sum_products::<V, PAIRS, LANES, _>(
        left.len(),
        #[inline(always)]
        |index| (&left[index], &right[index], index),
        #[inline(always)]
        |(left, _, index), step, row| {
            if let (Some(ahead), 0) = (ahead, row) {
                let step = index * LANES + step;
                prefetch(ahead.left.cast::<u8>().wrapping_add(step * size_of::<Block>() / LANES));
                prefetch(ahead.right.0.wrapping_add(step * ahead.right.1));
            }
            left[row][step]
        },
        |(_, right, _), step, half| &right[step][half],
        store,
    );
}

/// `left^T * right`, where the sum runs over the rows of `count` blocks on either side.
///
/// Those of `left` lie `strides[0]` apart, and their lanes from `first_lane` are the result's rows. Pairs of blocks of
/// `right`, `strides[1]` apart, hold its columns.
#[inline(always)]
pub fn multiply_transposed<V: Vector, const PAIRS: bool>(
    (left, first_lane): (&[Block], usize),
    right: &[Block],
    strides: [usize; 2],
    count: usize,
    store: impl FnMut(usize, usize, V),
) {
    assert!(first_lane <= LANES - ROWS);
    sum_products::<V, PAIRS, ROWS, _>(
        count,
        #[inline(always)]
        |index| (&left[index * strides[0]], &right[index * strides[1]..][..2]),
        |(left, _), step, row| left[step][first_lane + row],
        |(_, right), step, half| &right[half][step],
        store,
    );
}

#[inline(always)]
fn sum_products<'a, V: Vector, const PAIRS: bool, const STEPS: usize, G: Copy>(
    groups: usize,
    group: impl Fn(usize) -> G,
    left: impl Fn(G, usize, usize) -> f32,
    right: impl Fn(G, usize, usize) -> &'a Line,
    mut store: impl FnMut(usize, usize, V),
) {
    let (rows, halves) = V::BLOCK;
    for part in 0..ROWS / rows * (2 / halves) {
        let (first_row, first_half) = (part % (ROWS / rows) * rows, part / (ROWS / rows) * halves);
        let mut sums = [[V::zero(); 2]; ROWS];
        for index in 0..groups {
            let group = group(index);
            for step in 0..STEPS {
                for (row, sums) in sums[..rows].iter_mut().enumerate() {
                    let a = V::splat(left(group, step, first_row + row));
                    for (half, sum) in sums[..halves].iter_mut().enumerate() {
                        let b = V::load(right(group, step, first_half + half));
                        *sum = if PAIRS { sum.add_pair_products(a, b) } else { a.mul_add(b, *sum) };
                    }
                }
            }
        }
        unrolled!(ROW < rows => unrolled!(HALF < halves => store(first_row + ROW, first_half + HALF, sums[ROW][HALF % 2])));
    }
}

/// Repeats `$body` for each `$index` below `$count`, at most 8, so that arrays which it indexes stay in registers.
macro_rules! unrolled {
    ($index:ident < $count:expr => $body:expr) => {
        unrolled!(@ $index, $count, $body, 0 1 2 3 4 5 6 7)
    };
    (@ $index:ident, $count:expr, $body:expr, $($value:literal)*) => {{$({
        const $index: usize = $value;
        if $index < $count {
            $body
        }
    })*}};
}
pub(super) use unrolled;
