//! The operators that the networks are written in.

mod options;

pub use options::{DeviceChoice, Precision};
