//! Colouring a data set over a grid of line-art sources and hint ratios, and scoring the result.
//!
//! A [`Plan`] says which pictures to make. [`sample`] has a [`Colorizer`] make those that a folder lacks, [`score`]
//! turns the folder into a [`Summary`], and [`report`] integrates that into a [`Row`] of the paper's tables.
//! `examples/own_model.rs` does all of it for a colorizer of its own.

mod colorizer;
mod export;
mod manifest;
mod plan;
mod report;
mod results;
mod row;
mod sample;
mod score;
mod sheets;
mod summary;

pub use colorizer::{Colorizer, DetFill, Drawing, Identity};
pub use export::export;
pub use plan::{Cell, Plan, Shard};
pub use report::report;
pub use results::Results;
pub use row::{Format, Row};
pub use sample::{Sampled, sample};
pub use score::{score, score_share};
pub use summary::Summary;

/// Told how many pictures are done, of how many. A picture under way counts in part.
pub type Progress<'a> = &'a mut dyn FnMut(f64, usize);
