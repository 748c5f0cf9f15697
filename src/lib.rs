//! Deterministic colour hints, the DetFill line-art colorization model, and Hint-AUC.
//!
//! The modules form layers; each calls only those listed before it.
//!
//! | layer | modules |
//! |---|---|
//! | plumbing | [`files`], [`random`] |
//! | operators | [`engine`], [`launch`] |
//! | pictures | [`data`], [`hints`], [`prepare`] |
//! | networks | [`model`], [`fetch`], [`checkpoint`], [`config`] |
//! | jobs | [`eval`], [`run`], [`train`], [`colorize`] |

pub mod checkpoint;
pub mod colorize;
pub mod config;
pub mod data;
pub mod engine;
pub mod eval;
pub mod fetch;
pub mod files;
pub mod hints;
mod kernels;
pub mod launch;
pub mod model;
pub mod prepare;
pub mod random;
pub mod run;
pub mod train;
