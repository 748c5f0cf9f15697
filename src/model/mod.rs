//! DetFill (Madono, Yuan, Simo-Serra 2026): a U-Net that walks a Brownian bridge from line art to a picture.
//!
//! Both ends of the bridge have five channels. The condition `y` is line art, hint mask and hint colour; the target
//! `x0` is the same line art and mask, then the true colour.
//!
//! ```
//! use candle_core::{DType, Device, Tensor};
//! use detfill::engine::{DeviceChoice, Engine, Precision};
//! use detfill::model::{Architecture, Sampling, UNet};
//!
//! let engine = Engine::open(DeviceChoice::Cpu, Precision::Exact)?;
//! let untrained = Architecture::new(32, vec![1, 2], 1)?.initial_weights(1)?;
//! let y = Tensor::zeros((1, 5, 16, 24), DType::F32, &Device::Cpu)?;
//! let sampling = Sampling::new(None, 10, 1234)?;
//! let x0 = sampling.sample(&UNet::new(&engine, &untrained)?, &y, &["an id"], &mut |_| ())?;
//! assert_eq!(x0.dims(), y.dims());
//! # anyhow::Ok(())
//! ```

mod architecture;
mod bridge;
#[cfg(test)]
pub(crate) mod tests;
mod unet;

pub use architecture::{Architecture, Weights};
pub use bridge::{Sampler, Sampling, TIME_STEPS, training_pair};
pub use unet::UNet;

/// The channels at either end of the bridge.
pub const STATE_CHANNELS: usize = 5;
/// The side of the paper's pictures.
pub(crate) const PAPER_SIZE: u32 = 256;
/// The steps behind the paper's numbers.
pub(crate) const PAPER_STEPS: usize = 200;
