//! Pictures, data roots, and the model's inputs.
//!
//! A [`Root`] says where a picture's files are. Its [`HintMaps`] hold the hints of every region; keeping some of the
//! regions gives the [`Inputs`] that a colorizer sees.

mod inputs;
mod list;
mod names;
pub mod picture;
pub mod ratio;
pub mod resize;
mod root;
pub mod select;
pub mod sheet;
pub mod text;

pub use inputs::{HintMaps, Inputs, to_picture};
pub use list::Item;
pub use names::{Domain, Hint, Source, Split};
pub use ratio::Ratio;
pub use root::Root;
pub use select::{Order, Regions};
