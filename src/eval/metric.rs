//! The metrics by name.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Error, Result, bail};
use serde::{Deserialize, Serialize};

/// A score of one prediction against its ground truth.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Metric {
    /// Mean squared error.
    Mse,
    /// Peak signal-to-noise ratio in dB; 100 for identical pictures.
    Psnr,
    /// Structural similarity, as torchmetrics 1.4.0 computes it.
    Ssim,
    /// LPIPS on AlexNet.
    Lpips,
    /// Similarity of OpenCLIP ViT-B/32 embeddings.
    Openclip,
    /// Similarity of DINOv2-base embeddings.
    Dino,
    /// DreamSim's ensemble distance.
    Dreamsim,
    /// Mean absolute error.
    Mae,
    /// Multi-scale structural similarity.
    MsSsim,
    /// Mean CIEDE2000 colour difference.
    Deltae,
    /// LPIPS on VGG16.
    LpipsVgg,
    /// Deep image structure and texture similarity.
    Dists,
}

use Metric::*;

impl Metric {
    /// Every metric, the paper's first.
    pub const ALL: [Self; 12] =
        [Mse, Psnr, Ssim, Lpips, Openclip, Dino, Dreamsim, Mae, MsSsim, Deltae, LpipsVgg, Dists];
    /// The seven columns of the paper's tables.
    pub const PAPER: [Self; 7] = [Mse, Psnr, Ssim, Lpips, Openclip, Dino, Dreamsim];
    /// The paper's metrics that need no download.
    pub const DEFAULT: [Self; 3] = [Mse, Psnr, Ssim];

    fn spellings(self) -> (&'static str, &'static str) {
        match self {
            Mse => ("mse", "MSE"),
            Psnr => ("psnr", "PSNR"),
            Ssim => ("ssim", "SSIM"),
            Lpips => ("lpips", "LPIPS"),
            Openclip => ("openclip", "OpenCLIP"),
            Dino => ("dino", "DINO"),
            Dreamsim => ("dreamsim", "DreamSim"),
            Mae => ("mae", "MAE"),
            MsSsim => ("ms_ssim", "MS-SSIM"),
            Deltae => ("deltae", "CIEDE2000"),
            LpipsVgg => ("lpips_vgg", "LPIPS-VGG"),
            Dists => ("dists", "DISTS"),
        }
    }

    /// The name in flags, JSON keys and CSV headers.
    pub fn name(self) -> &'static str {
        self.spellings().0
    }

    /// The name in tables and plots.
    pub fn label(self) -> &'static str {
        self.spellings().1
    }

    /// Whether the metric is a distance rather than a similarity.
    pub fn lower_is_better(self) -> bool {
        !matches!(self, Psnr | Ssim | MsSsim | Openclip | Dino)
    }

    /// Whether the metric runs a pretrained network.
    pub fn needs_weights(self) -> bool {
        matches!(self, Lpips | Openclip | Dino | Dreamsim | LpipsVgg | Dists)
    }

    /// Reads names in any letter case, with `paper` for the seven and `all` for the twelve. Repeats are dropped.
    pub fn parse_list(names: &[impl AsRef<str>]) -> Result<Vec<Self>> {
        let mut metrics = Vec::new();
        for name in names.iter().flat_map(|word| word.as_ref().split(',')).filter(|name| !name.is_empty()) {
            let named = match name.to_lowercase().as_str() {
                "paper" => Self::PAPER.to_vec(),
                "all" => Self::ALL.to_vec(),
                _ => vec![name.parse()?],
            };
            for metric in named {
                if !metrics.contains(&metric) {
                    metrics.push(metric);
                }
            }
        }
        metrics.first().context("no metric is named; use for example mse, psnr or ssim")?;
        Ok(metrics)
    }
}

impl FromStr for Metric {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let name = text.to_lowercase();
        if ["fid", "kid"].contains(&name.as_str()) {
            bail!("`{text}` compares two folders, not two pictures; use `detfill eval --set_metrics {name}`");
        }
        let known = || Self::ALL.map(Self::name).join(", ");
        let metric = Self::ALL.into_iter().find(|metric| metric.name() == name);
        metric.with_context(|| format!("`{text}` is not a metric; use paper, all, {}", known()))
    }
}

impl fmt::Display for Metric {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_expand_and_keep_their_order() {
        assert_eq!(Metric::parse_list(&["MS_SSIM,dino", "paper"]).unwrap()[..4], [MsSsim, Dino, Mse, Psnr]);
        assert_eq!(Metric::parse_list(&["all", "paper"]).unwrap(), Metric::ALL);
        assert!(Metric::parse_list(&["fid"]).unwrap_err().to_string().contains("--set_metrics"));
        for metric in Metric::ALL {
            assert_eq!(serde_json::to_value(metric).unwrap(), metric.name());
        }
    }
}
