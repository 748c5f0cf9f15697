//! The protocol's named choices.

use std::fmt;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

/// How line art was drawn from a colour picture.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Source {
    /// Sketch simplification (index 0).
    #[value(alias = "0")]
    Pysimp,
    /// Extended difference of Gaussians (index 1).
    #[value(alias = "1", alias = "XDoG")]
    Xdog,
    /// sketchKeras (index 2).
    #[value(alias = "2", alias = "sketchKeras")]
    Sketchkeras,
}

impl Source {
    /// Every source, by index.
    pub const ALL: [Self; 3] = [Self::Pysimp, Self::Xdog, Self::Sketchkeras];

    /// Upstream's number for this source.
    pub fn index(self) -> usize {
        self as usize
    }

    /// Its folder under a root's `sketch/`.
    pub fn folder(self) -> &'static str {
        ["pysimp", "XDoG", "sketchkeras"][self.index()]
    }
}

/// The shape of the colour hints.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Hint {
    /// One stroke along each region.
    #[default]
    Scribble,
    /// One pixel of each region's stroke.
    Dot,
}

/// The kind of pictures in a root.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Domain {
    /// Illustrations.
    #[default]
    Illust,
    /// Natural images.
    Real,
}

/// A part of a data set, named as its list is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Split {
    /// The pictures to train on.
    Train,
    /// The pictures to watch training with.
    Valid,
    /// The pictures to sample and score.
    Test,
}

macro_rules! display_as_on_the_command_line {
    ($($choice:ty),*) => {$(
        impl fmt::Display for $choice {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(self.to_possible_value().ok_or(fmt::Error)?.get_name())
            }
        }
    )*};
}

display_as_on_the_command_line!(Source, Hint, Domain, Split);
