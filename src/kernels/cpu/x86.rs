//! [`Vector`] on AVX-512 and on AVX2.
//!
//! Every `unsafe` block here runs an instruction of its type's set, which `dispatch!` has found in the processor, or
//! reads sixteen floats as registers of the same size.

use std::arch::x86_64::*;
use std::mem::transmute;
use std::ops::{Add, Div, Mul, Sub};

use super::vector::{Line, Vector};

#[derive(Clone, Copy)]
pub struct Avx512(__m512);

#[derive(Clone, Copy)]
pub struct Avx2(__m256, __m256);

/// Defines methods whose bodies are one register's worth of intrinsics.
macro_rules! methods {
    (Avx512: $(fn $name:ident($first:ident $(, $other:ident)*) $body:block)*) => {$(
        #[inline(always)]
        fn $name(self $(, $other: Self)*) -> Self {
            let ($first, $($other,)*) = (self.0, $($other.0,)*);
            // SAFETY: see the top of the file.
            Self(unsafe { $body })
        }
    )*};
    (Avx2: $(fn $name:ident($first:ident $(, $other:ident)*) $body:block)*) => {$(
        #[inline(always)]
        fn $name(self $(, $other: Self)*) -> Self {
            #[inline(always)]
            fn half($first: __m256 $(, $other: __m256)*) -> __m256 {
                // SAFETY: see the top of the file.
                unsafe { $body }
            }
            Self(half(self.0 $(, $other.0)*), half(self.1 $(, $other.1)*))
        }
    )*};
}

macro_rules! operators {
    ($($name:ident $method:ident $wide:ident $narrow:ident),*) => {$(
        impl $name for Avx512 {
            type Output = Self;
            methods!(Avx512: fn $method(a, b) { $wide(a, b) });
        }

        impl $name for Avx2 {
            type Output = Self;
            methods!(Avx2: fn $method(a, b) { $narrow(a, b) });
        }
    )*};
}
operators!(
    Add add _mm512_add_ps _mm256_add_ps,
    Sub sub _mm512_sub_ps _mm256_sub_ps,
    Mul mul _mm512_mul_ps _mm256_mul_ps,
    Div div _mm512_div_ps _mm256_div_ps
);

impl Vector for Avx512 {
    const BLOCK: (usize, usize) = (8, 2);

    #[inline(always)]
    fn splat(value: f32) -> Self {
        // SAFETY: see the top of the file.
        Self(unsafe { _mm512_set1_ps(value) })
    }

    #[inline(always)]
    fn load(line: &Line) -> Self {
        // SAFETY: see the top of the file.
        Self(unsafe { _mm512_loadu_ps(line.as_ptr()) })
    }

    #[inline(always)]
    fn line(self) -> Line {
        // SAFETY: see the top of the file.
        unsafe { transmute(self.0) }
    }

    methods! { Avx512:
        fn mul_add(x, a, b) { _mm512_fmadd_ps(x, a, b) }
        fn max(a, b) { _mm512_max_ps(a, b) }
        fn min(a, b) { _mm512_min_ps(a, b) }
        fn low_bits_to_exponent(x) { _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_castps_si512(x), 23)) }
        fn pair_with(low, high) {
            let high = _mm512_slli_epi32(_mm512_castps_si512(high), 16);
            _mm512_castsi512_ps(_mm512_mask_blend_epi16(0xAAAA_AAAA, _mm512_castps_si512(low), high))
        }
        fn add_pair_products(sum, a, b) {
            let (a, b) = (_mm512_castps_si512(a), _mm512_castps_si512(b));
            _mm512_castsi512_ps(_mm512_dpwssd_epi32(_mm512_castps_si512(sum), a, b))
        }
        fn to_floats(x) { _mm512_cvtepi32_ps(_mm512_castps_si512(x)) }
    }

    #[inline(always)]
    fn sum(self) -> f32 {
        // SAFETY: see the top of the file; AVX-512 includes AVX2.
        unsafe { Avx2(_mm512_castps512_ps256(self.0), _mm512_extractf32x8_ps(self.0, 1)) }.sum()
    }
}

impl Vector for Avx2 {
    const BLOCK: (usize, usize) = (4, 1);

    #[inline(always)]
    fn splat(value: f32) -> Self {
        // SAFETY: see the top of the file.
        unsafe { Self(_mm256_set1_ps(value), _mm256_set1_ps(value)) }
    }

    #[inline(always)]
    fn load(line: &Line) -> Self {
        // SAFETY: see the top of the file.
        unsafe { Self(_mm256_loadu_ps(line.as_ptr()), _mm256_loadu_ps(line[8..].as_ptr())) }
    }

    #[inline(always)]
    fn line(self) -> Line {
        // SAFETY: see the top of the file.
        unsafe { transmute([self.0, self.1]) }
    }

    methods! { Avx2:
        fn mul_add(x, a, b) { _mm256_fmadd_ps(x, a, b) }
        fn max(a, b) { _mm256_max_ps(a, b) }
        fn min(a, b) { _mm256_min_ps(a, b) }
        fn low_bits_to_exponent(x) { _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_castps_si256(x), 23)) }
        fn pair_with(low, high) {
            let high = _mm256_slli_epi32(_mm256_castps_si256(high), 16);
            _mm256_castsi256_ps(_mm256_blend_epi16(_mm256_castps_si256(low), high, 0xAA))
        }
        fn add_pair_products(sum, a, b) {
            let products = _mm256_madd_epi16(_mm256_castps_si256(a), _mm256_castps_si256(b));
            _mm256_castsi256_ps(_mm256_add_epi32(_mm256_castps_si256(sum), products))
        }
        fn to_floats(x) { _mm256_cvtepi32_ps(_mm256_castps_si256(x)) }
    }

    #[inline(always)]
    fn sum(self) -> f32 {
        // SAFETY: see the top of the file.
        unsafe {
            let eight = _mm256_add_ps(self.0, self.1);
            let four = _mm_add_ps(_mm256_castps256_ps128(eight), _mm256_extractf128_ps(eight, 1));
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        }
    }
}
