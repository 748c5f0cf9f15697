//! Winograd's minimal filtering (Lavin and Gray 2016): `Y = A^T [(G g G^T) . (B^T d B)] A` for each tile.
//!
//! The three matrices are derived at compile time from the points at which the polynomials are evaluated.

use std::f64::consts::{FRAC_1_SQRT_2, SQRT_2};

use super::isa::Isa;
use super::product::unrolled;
use super::vector::{Line, Vector, dispatch};

/// A way to cut a convolution into matrix products. Lengths are along one axis.
pub struct Tile {
    /// The input pixels that a tile reads.
    pub reads: usize,
    /// The input pixels from one tile to the next.
    pub step: usize,
    /// The output pixels that it writes.
    pub writes: usize,
    /// The products that it takes.
    pub points: usize,
    /// The filter's length.
    pub taps: usize,
    /// `B^T`.
    pub input: Transform,
    /// `G`.
    pub filter: Transform,
    /// `A^T`.
    pub output: Transform,
    /// `A`, which carries the output's gradient to the products.
    pub output_gradient: Transform,
    /// `G^T`, which carries the products' gradient to the filter.
    pub filter_gradient: Transform,
}

impl Tile {
    /// The products of a whole tile.
    pub fn positions(&self) -> usize {
        self.points * self.points
    }
}

macro_rules! tile {
    ($matrices:expr, step: $step:literal) => {{
        const MATRICES: [Matrix; 3] = $matrices;
        Tile {
            reads: MATRICES[0].columns,
            step: $step,
            writes: MATRICES[2].rows,
            points: MATRICES[0].rows,
            taps: MATRICES[1].columns,
            input: tile!(MATRICES[0]),
            filter: tile!(MATRICES[1]),
            output: tile!(MATRICES[2]),
            output_gradient: tile!(MATRICES[2].transposed()),
            filter_gradient: tile!(MATRICES[1].transposed()),
        }
    }};
    ($matrix:expr) => {{
        struct This;
        impl Constant for This {
            const MATRIX: Matrix = $matrix;
        }
        apply::<This>
    }};
}

/// No transform: one product for each output pixel, over its whole patch.
pub static DIRECT: Tile = tile!(toom_cook(&[], 1), step: 1);

/// F(4x4, 3x3): a quarter of the multiplications. These points halve the 16-bit error of the usual 0, ±1, ±2.
pub static FOUR: Tile = tile!(toom_cook(&[0.0, FRAC_1_SQRT_2, -FRAC_1_SQRT_2, SQRT_2, -SQRT_2], 3), step: 4);

/// F(4x4, 3x3) of a doubled picture, read from the small one: 25 products for 36.
pub static DOUBLING: Tile = tile!(after_doubling(toom_cook(&[-1.0, 0.0, 1.0, 2.0, -2.0], 3)), step: 2);

/// It has room for every index that [`unrolled`] names.
#[derive(Clone, Copy)]
struct Matrix {
    rows: usize,
    columns: usize,
    at: [[f64; 8]; 8],
}

/// `for` is not allowed in a constant function.
macro_rules! each {
    ($index:ident < $count:expr => $body:expr) => {{
        let mut $index = 0;
        while $index < $count {
            $body;
            $index += 1;
        }
    }};
}

impl Matrix {
    const fn zeros(rows: usize, columns: usize) -> Self {
        Self { rows, columns, at: [[0.0; 8]; 8] }
    }

    const fn transposed(self) -> Self {
        let mut result = Self::zeros(self.columns, self.rows);
        each!(i < 8 => each!(j < 8 => result.at[i][j] = self.at[j][i]));
        result
    }
}

/// `B^T`, `G` and `A^T` for the given points and infinity.
const fn toom_cook(points: &[f64], taps: usize) -> [Matrix; 3] {
    let (last, count) = (points.len(), points.len() + 1);
    let (mut input, mut filter) = (Matrix::zeros(count, count), Matrix::zeros(count, taps));
    let mut output = Matrix::zeros(count + 1 - taps, count);
    each!(i < count => {
        // The polynomial whose roots are the other points, and its value at this one.
        let (mut polynomial, mut value) = ([1.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0], 1.0);
        each!(j < last => if j != i {
            let before = polynomial;
            each!(k < 8 => polynomial[k] = if k > 0 { before[k - 1] } else { 0.0 } - points[j] * before[k]);
            value *= if i < last { points[i] - points[j] } else { 1.0 };
        });
        input.at[i] = polynomial;
        let mut power = 1.0;
        each!(k < 8 => if i < last {
            (filter.at[i][k], output.at[k][i]) = (power / value, power);
            power *= points[i];
        });
    });
    (filter.at[last][taps - 1], output.at[output.rows - 1][last]) = (1.0, 1.0);
    [input, filter, output]
}

/// With the points -1, 0, 1 and ±p, the first row of `B^T` takes a doubled signal `(a, b, b, c, c, d)` to zero.
const fn after_doubling([input, filter, output]: [Matrix; 3]) -> [Matrix; 3] {
    let kept = input.rows - 1;
    let mut result = [
        Matrix::zeros(kept, input.columns / 2 + 1),
        Matrix::zeros(kept, filter.columns),
        Matrix::zeros(output.rows, kept),
    ];
    each!(i < kept => each!(k < input.columns => {
        result[0].at[i][k.div_ceil(2)] += input.at[i + 1][k];
        (result[1].at[i][k], result[2].at[k][i]) = (filter.at[i + 1][k], output.at[k][i + 1]);
    }));
    result
}

/// Distances in lines: along the axis that a matrix acts on, then for each of three loops around it, outermost first.
pub type Strides = [usize; 4];

/// Multiplies vectors of lines by a matrix, over three nested loops with the given counts.
pub type Transform = fn(Isa, [usize; 3], (&[Line], Strides), (&mut [Line], Strides));

trait Constant {
    const MATRIX: Matrix;
}

fn apply<M: Constant>(isa: Isa, counts: [usize; 3], from: (&[Line], Strides), to: (&mut [Line], Strides)) {
    let last = |length: usize, [along, a, b, c]: Strides| {
        (length - 1) * along + (counts[0] - 1) * a + (counts[1] - 1) * b + (counts[2] - 1) * c
    };
    assert!(
        !counts.contains(&0)
            && last(M::MATRIX.columns, from.1) < from.0.len()
            && last(M::MATRIX.rows, to.1) < to.0.len()
    );
    dispatch!(isa, V => apply_within_bounds::<V, M>(counts, from, to));
}

#[inline(always)]
fn apply_within_bounds<V: Vector, M: Constant>(
    counts: [usize; 3],
    (from, from_strides): (&[Line], Strides),
    (to, to_strides): (&mut [Line], Strides),
) {
    for a in 0..counts[0] {
        for b in 0..counts[1] {
            for c in 0..counts[2] {
                let index = |strides: Strides, i| i * strides[0] + a * strides[1] + b * strides[2] + c * strides[3];
                let mut x = [V::zero(); 8];
                // SAFETY: `apply` has checked the largest index.
                unrolled!(J < M::MATRIX.columns => x[J] = V::load(unsafe { from.get_unchecked(index(from_strides, J)) }));
                unrolled!(I < M::MATRIX.rows => {
                    // Adding to -0 changes nothing, so the compiler drops it.
                    let mut sum = V::splat(-0.0);
                    unrolled!(J < M::MATRIX.columns => if const { M::MATRIX.at[I][J].abs() > 1e-9 } {
                        sum = x[J].mul_add(V::splat(const { M::MATRIX.at[I][J] as f32 }), sum);
                    });
                    // SAFETY: as above.
                    *unsafe { to.get_unchecked_mut(index(to_strides, I)) } = sum.line();
                });
            }
        }
    }
}
