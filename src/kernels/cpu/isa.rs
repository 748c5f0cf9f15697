//! Which instruction set the kernels use, chosen at run time.

use std::fmt;
use std::sync::LazyLock;

use anyhow::{Result, anyhow};

/// An instruction set that this processor has: only [`Isa::available`] makes one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Isa(Level);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Level {
    /// Whatever the compiler's target has, such as SSE2 or NEON.
    Portable,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    /// With VNNI. The first AVX-512 processors lack it, and take AVX2.
    #[cfg(target_arch = "x86_64")]
    Avx512,
}

static CHOSEN: LazyLock<Result<Isa, String>> = LazyLock::new(|| {
    let names = ["portable", "avx2", "avx512"];
    let cap = std::env::var("DETFILL_ISA").ok().filter(|name| !name.is_empty()).unwrap_or("avx512".into());
    let level = names.iter().position(|name| cap.eq_ignore_ascii_case(name));
    let level = level.ok_or(format!("DETFILL_ISA is `{cap}`; use one of {}", names.join(", ")))?;
    let available = Isa::available();
    Ok(available[level.min(available.len() - 1)])
});

impl Isa {
    /// Every instruction set that this processor has, the best last.
    pub fn available() -> Vec<Self> {
        #[allow(unused_mut)]
        let mut levels = vec![Self(Level::Portable)];
        #[cfg(target_arch = "x86_64")]
        {
            use std::arch::is_x86_feature_detected as has;
            if has!("avx2") && has!("fma") {
                levels.push(Self(Level::Avx2));
                if has!("avx512f") && has!("avx512bw") && has!("avx512dq") && has!("avx512vl") && has!("avx512vnni") {
                    levels.push(Self(Level::Avx512));
                }
            }
        }
        levels
    }

    /// The best one that `DETFILL_ISA` allows.
    pub fn chosen() -> Result<Self> {
        CHOSEN.clone().map_err(|message| anyhow!(message))
    }

    pub(super) fn level(self) -> Level {
        self.0
    }
}

impl fmt::Display for Isa {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["portable", "AVX2", "AVX-512"][self.0 as usize])
    }
}

/// Runs `work` with the compiler free to use the best instruction set.
///
/// The closure, and all that it calls, must be `#[inline(always)]`: a function that stays a call is compiled for the
/// plain target.
#[inline]
pub fn vectorised<R>(work: impl FnOnce() -> R) -> R {
    CHOSEN.as_ref().map_or(Isa(Level::Portable), |isa| *isa).enable(work)
}

impl Isa {
    #[inline]
    pub(super) fn enable<R>(self, work: impl FnOnce() -> R) -> R {
        match self.0 {
            Level::Portable => work(),
            // SAFETY: an `Isa` exists only for what the processor has.
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 => unsafe { with_avx2(work) },
            // SAFETY: as above.
            #[cfg(target_arch = "x86_64")]
            Level::Avx512 => unsafe { with_avx512(work) },
        }
    }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,fma")]
pub(super) fn with_avx2<R>(work: impl FnOnce() -> R) -> R {
    work()
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,fma,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
pub(super) fn with_avx512<R>(work: impl FnOnce() -> R) -> R {
    work()
}

/// Lets a closure that is bound to a name carry `#[inline(always)]`, which stable Rust allows on arguments only.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
pub(super) fn inlined<R, F: FnOnce() -> R>(work: F) -> F {
    work
}
