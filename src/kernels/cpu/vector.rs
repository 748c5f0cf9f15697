//! Sixteen floats, in as many registers as an instruction set needs. Every kernel is written once over [`Vector`].
//!
//! The same operations run in the same order on each, so AVX-512, AVX2 and NEON give the same bits.

use std::ops::{Add, Div, Mul, Sub};

/// The floats of a vector.
pub const LANES: usize = 16;
/// A vector in memory: one cache line.
pub type Line = [f32; LANES];

/// Adding this to a float below 2^22 leaves the nearest integer in the low bits of the sum.
pub const ROUNDER: f32 = 12_582_912.0;

/// The operations of the kernels. Use an implementation only inside [`dispatch!`], which checks the processor.
pub trait Vector: Copy + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self> {
    /// The rows and vectors of sums that fit in the registers beside their operands.
    const BLOCK: (usize, usize);

    fn splat(value: f32) -> Self;
    fn load(line: &Line) -> Self;
    fn line(self) -> Line;
    /// `self * a + b`.
    fn mul_add(self, a: Self, b: Self) -> Self;
    /// `other` where either is not a number.
    fn max(self, other: Self) -> Self;
    /// `other` where either is not a number.
    fn min(self, other: Self) -> Self;
    /// Shifts each lane's low bits into its exponent.
    fn low_bits_to_exponent(self) -> Self;
    /// Each lane's low 16 bits below those of `high`: a pair of i16.
    fn pair_with(self, high: Self) -> Self;
    /// Adds the dot products of the i16 pairs of `a` and `b` to the i32 lanes of `self`.
    fn add_pair_products(self, a: Self, b: Self) -> Self;
    /// Converts i32 lanes to floats.
    fn to_floats(self) -> Self;
    /// The sum of the lanes, adding the upper half to the lower until one is left.
    fn sum(self) -> f32;

    #[inline(always)]
    fn zero() -> Self {
        Self::splat(0.0)
    }

    /// The first sixteen of `floats`, or all of them and then zeros.
    #[inline(always)]
    fn load_first(floats: &[f32]) -> Self {
        match floats.first_chunk() {
            Some(line) => Self::load(line),
            None => {
                std::hint::cold_path();
                let mut line = [0.0; LANES];
                line[..floats.len()].copy_from_slice(floats);
                Self::load(&line)
            }
        }
    }

    /// Writes as many lanes as `floats` holds, at most sixteen.
    #[inline(always)]
    fn store_first(self, floats: &mut [f32]) {
        match floats.first_chunk_mut() {
            Some(line) => *line = self.line(),
            None => {
                std::hint::cold_path();
                floats.copy_from_slice(&self.line()[..floats.len()]);
            }
        }
    }

    /// `2^self`, within 3e-7 relative. The argument is held within 60 of zero, which keeps later products normal.
    #[inline(always)]
    fn exp2(self) -> Self {
        const LN_2: f32 = std::f32::consts::LN_2;
        let x = Self::splat(60.0).min(Self::splat(-60.0).max(self));
        let biased = x + Self::splat(ROUNDER + 127.0);
        let fraction = x - (biased - Self::splat(ROUNDER + 127.0));
        let mut series = Self::splat(LN_2 * LN_2 * LN_2 * LN_2 * LN_2 * LN_2 / 720.0);
        for term in [
            LN_2 * LN_2 * LN_2 * LN_2 * LN_2 / 120.0,
            LN_2 * LN_2 * LN_2 * LN_2 / 24.0,
            LN_2 * LN_2 * LN_2 / 6.0,
            LN_2 * LN_2 / 2.0,
            LN_2,
            1.0,
        ] {
            series = series.mul_add(fraction, Self::splat(term));
        }
        series * biased.low_bits_to_exponent()
    }

    /// `1 / sigmoid(slope * self)`.
    #[inline(always)]
    fn inverse_sigmoid(self, slope: f32) -> Self {
        Self::splat(1.0) + (self * Self::splat(-slope * std::f32::consts::LOG2_E)).exp2()
    }

    /// `x (1 + erf(x / sqrt 2)) / 2`, with erf within 2e-7 (Abramowitz and Stegun 7.1.26).
    #[inline(always)]
    fn gelu(self) -> Self {
        let size = self.max(Self::zero() - self);
        let slope = Self::splat(0.327_591_1 * std::f32::consts::FRAC_1_SQRT_2);
        let t = Self::splat(1.0) / size.mul_add(slope, Self::splat(1.0));
        let mut series = Self::zero();
        for term in [1.061_405_4, -1.453_152, 1.421_413_7, -0.284_496_74, 0.254_829_6] {
            series = (series + Self::splat(term)) * t;
        }
        let tail = series * (self * self * Self::splat(-0.5 * std::f32::consts::LOG2_E)).exp2();
        Self::zero().max(self) - Self::splat(0.5) * size * tail
    }
}

/// Evaluates `$body` with the type `$vector` and the instructions of `$isa`. All that it calls on vectors must be
/// `#[inline(always)]`.
macro_rules! dispatch {
    ($isa:expr, $vector:ident => $body:expr) => {{
        use $crate::kernels::cpu::{isa, vector};
        match $isa.level() {
            isa::Level::Portable => {
                type $vector = vector::Portable;
                $body
            }
            #[cfg(target_arch = "x86_64")]
            isa::Level::Avx2 => {
                type $vector = $crate::kernels::cpu::x86::Avx2;
                let work = isa::inlined(
                    #[inline(always)]
                    || $body,
                );
                // SAFETY: an `Isa` exists only for what the processor has.
                unsafe { isa::with_avx2(work) }
            }
            #[cfg(target_arch = "x86_64")]
            isa::Level::Avx512 => {
                type $vector = $crate::kernels::cpu::x86::Avx512;
                let work = isa::inlined(
                    #[inline(always)]
                    || $body,
                );
                // SAFETY: as above.
                unsafe { isa::with_avx512(work) }
            }
        }
    }};
}
pub(super) use dispatch;

/// Asks for the cache line at `address`, which may be any address, ahead of its use.
#[inline(always)]
pub fn prefetch<T>(address: *const T) {
    // SAFETY: SSE is part of x86-64, and a prefetch never faults.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_prefetch(address.cast(), std::arch::x86_64::_MM_HINT_T1);
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// Plain arrays, which the compiler turns into NEON or SSE2.
#[derive(Clone, Copy)]
pub struct Portable(Line);

impl Portable {
    #[inline(always)]
    fn each(mut self, change: impl Fn(f32, usize) -> f32) -> Self {
        for (lane, value) in self.0.iter_mut().enumerate() {
            *value = change(*value, lane);
        }
        self
    }
}

macro_rules! lane_by_lane {
    ($($name:ident $method:ident),*) => {$(
        impl $name for Portable {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                self.each(|x, lane| x.$method(other.0[lane]))
            }
        }
    )*};
}
lane_by_lane!(Add add, Sub sub, Mul mul, Div div);

impl Vector for Portable {
    const BLOCK: (usize, usize) = if cfg!(target_arch = "aarch64") { (4, 1) } else { (2, 1) };

    #[inline(always)]
    fn splat(value: f32) -> Self {
        Self([value; LANES])
    }

    #[inline(always)]
    fn load(line: &Line) -> Self {
        Self(*line)
    }

    #[inline(always)]
    fn line(self) -> Line {
        self.0
    }

    /// Rounds twice where the target may lack the instruction, since the library call is twenty times slower.
    #[inline(always)]
    fn mul_add(self, a: Self, b: Self) -> Self {
        if cfg!(target_arch = "aarch64") { self.each(|x, lane| x.mul_add(a.0[lane], b.0[lane])) } else { self * a + b }
    }

    #[inline(always)]
    fn max(self, other: Self) -> Self {
        self.each(|x, lane| if x > other.0[lane] { x } else { other.0[lane] })
    }

    #[inline(always)]
    fn min(self, other: Self) -> Self {
        self.each(|x, lane| if x < other.0[lane] { x } else { other.0[lane] })
    }

    #[inline(always)]
    fn low_bits_to_exponent(self) -> Self {
        self.each(|x, _| f32::from_bits(x.to_bits() << 23))
    }

    #[inline(always)]
    fn pair_with(self, high: Self) -> Self {
        self.each(|x, lane| f32::from_bits(x.to_bits() & 0xFFFF | high.0[lane].to_bits() << 16))
    }

    #[inline(always)]
    fn add_pair_products(self, a: Self, b: Self) -> Self {
        let halves = |x: f32| (i32::from(x.to_bits() as i16), x.to_bits() as i32 >> 16);
        self.each(|sum, lane| {
            let (a, b) = (halves(a.0[lane]), halves(b.0[lane]));
            f32::from_bits(sum.to_bits().wrapping_add_signed((a.0 * b.0).wrapping_add(a.1 * b.1)))
        })
    }

    #[inline(always)]
    fn to_floats(self) -> Self {
        self.each(|x, _| x.to_bits() as i32 as f32)
    }

    #[inline(always)]
    fn sum(mut self) -> f32 {
        for half in [8, 4, 2, 1] {
            for lane in 0..half {
                self.0[lane] += self.0[lane + half];
            }
        }
        self.0[0]
    }
}

#[cfg(test)]
mod tests {
    use super::super::isa::Isa;
    use super::*;

    #[test]
    fn the_approximations_keep_their_bounds() {
        for isa in Isa::available() {
            for step in -59_000..59_000 {
                let x = step as f32 / 1000.0;
                let (exp2, gelu) = dispatch!(isa, V => (V::splat(x).exp2().line()[3], V::splat(x).gelu().line()[12]));
                let x = f64::from(x);
                assert!((f64::from(exp2) / x.exp2() - 1.0).abs() < 3e-7, "{isa}: 2^{x} = {exp2}");
                let expected = x * (1.0 + libm::erf(x / 2f64.sqrt())) / 2.0;
                assert!((f64::from(gelu) - expected).abs() <= 4e-7 * x.abs(), "{isa}: gelu({x}) = {gelu}");
            }
        }
    }
}
