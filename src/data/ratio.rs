//! Hint ratios and their spelling.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Error, Result, ensure};
use serde::{Deserialize, Serialize};

const WHOLE: u32 = 1_000_000;

/// The share of a picture's regions that keep their hints, from 0 to 1.
///
/// It is held in millionths, so that two ratios are equal exactly when their folders' names are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "f64", try_from = "f64")]
pub struct Ratio(u32);

impl Ratio {
    /// No hints.
    pub const NONE: Self = Self(0);
    /// The hints of every region.
    pub const ALL: Self = Self(WHOLE);
    /// The grid of the paper's tables.
    pub const PAPER_GRID: [Self; 8] =
        [Self::NONE, Self(10_000), Self(30_000), Self(50_000), Self(100_000), Self(250_000), Self(500_000), Self::ALL];

    /// Checks a number.
    pub fn new(value: f64) -> Result<Self> {
        ensure!((0.0..=1.0).contains(&value), "a hint ratio lies between 0 and 1, not at {value}; 10% is written 0.1");
        let ratio = Self((value * f64::from(WHOLE)).round() as u32);
        ensure!((ratio.value() - value).abs() < 1e-12, "the hint ratio {value} has over six decimals; round it");
        Ok(ratio)
    }

    /// The ratio as a number.
    pub fn value(self) -> f64 {
        f64::from(self.0) / f64::from(WHOLE)
    }

    /// How many of `regions` are kept. The product is taken in f64, as upstream takes it: 0.29 of 100 is 28.
    pub fn of(self, regions: usize) -> usize {
        (regions as f64 * self.value()) as usize
    }
}

/// A ratio as hintauc names its folder: the shortest decimal of two to six places (`0.00`, `0.10`, `0.075`).
pub fn spell(ratio: f64) -> String {
    let mut text = format!("{ratio:.6}");
    text.truncate(text.trim_end_matches('0').len().max(text.len().saturating_sub(4)));
    text
}

/// The ratios to sample or integrate over: `paper`, or a step, whose multiples are taken and then 1.
pub fn grid(name: &str) -> Result<Vec<Ratio>> {
    if name == "paper" {
        return Ok(Ratio::PAPER_GRID.into());
    }
    let step = name.parse::<Ratio>().ok().filter(|step| step.0 >= WHOLE / 1000);
    let step = step.with_context(|| format!("`{name}` is not a grid; use `paper` or a step from 0.001 to 1"))?;
    Ok((0..WHOLE).step_by(step.0 as usize).chain([WHOLE]).map(Ratio).collect())
}

impl fmt::Display for Ratio {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&spell(self.value()))
    }
}

impl FromStr for Ratio {
    type Err = Error;

    /// Reads `0.1` or `10%`.
    fn from_str(text: &str) -> Result<Self> {
        let (number, unit) = text.strip_suffix('%').map_or((text, 1.0), |percent| (percent, 100.0));
        let number = number.trim().parse::<f64>().ok();
        Self::new(number.with_context(|| format!("`{text}` is not a hint ratio; write 0.1 or 10%"))? / unit)
    }
}

impl TryFrom<f64> for Ratio {
    type Error = Error;

    fn try_from(value: f64) -> Result<Self> {
        Self::new(value)
    }
}

impl From<Ratio> for f64 {
    fn from(ratio: Ratio) -> f64 {
        ratio.value()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ratios_are_spelt_as_hintauc_spells_them() {
        let cases = [("0", "0.00"), ("-0", "0.00"), (".1", "0.10"), ("7.5%", "0.075"), ("1", "1.00")];
        for (text, folder) in cases.into_iter().chain([("0.30000000000000004", "0.30"), ("1e-6", "0.000001")]) {
            assert_eq!(text.parse::<Ratio>().unwrap().to_string(), folder);
        }
        for bad in ["10", "-0.1", "nan", "0,1", "", "0.3333333"] {
            assert!(bad.parse::<Ratio>().is_err(), "{bad}");
        }
    }

    #[test]
    fn the_count_of_kept_regions_rounds_as_in_f64() {
        assert_eq!([0.29, 0.3, 0.999, 1.0].map(|ratio| Ratio::new(ratio).unwrap().of(100)), [28, 30, 99, 100]);
    }

    #[test]
    fn a_grid_ends_at_one() {
        let values = |name| grid(name).unwrap().into_iter().map(Ratio::value).collect::<Vec<_>>();
        assert_eq!(values("0.16"), [0.0, 0.16, 0.32, 0.48, 0.64, 0.8, 0.96, 1.0]);
        assert_eq!(values("paper"), [0.0, 0.01, 0.03, 0.05, 0.1, 0.25, 0.5, 1.0]);
        assert_eq!(values("0.02").len(), 51);
        assert!(grid("0").is_err());
    }
}
