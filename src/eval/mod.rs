//! Scoring colorizations: the metrics, Hint-AUC and its plots.
//!
//! An [`Evaluator`] first reduces each picture to what its metrics read ([`Prepared`]), then scores any number of
//! predictions against one ground truth ([`Group`]). So a ground truth is decoded and embedded once for a whole grid.

mod auc;
mod colour;
mod evaluator;
mod grid;
pub mod lpips;
mod metric;
mod net;
pub mod pairing;
mod pixel;
pub mod plot;
mod report;
mod resize;
mod sets;
pub mod weights;

pub use auc::{Curve, hint_auc, protocol};
pub use evaluator::{Evaluator, Group, Prepared};
pub use grid::Grid;
pub use metric::Metric;
pub use report::{Scored, named};
pub use sets::{Cloud, SetScorer};

/// One value for each metric, in the order of [`Evaluator::metrics`].
pub type Scores = Vec<f64>;

/// The side that the protocol stretches pictures to before the pixel metrics, LPIPS, DISTS, FID and KID.
pub const RESIZE: u32 = 256;
