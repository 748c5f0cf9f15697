//! The metrics that compare embeddings by their cosine: OpenCLIP, DINOv2 and DreamSim (Fu et al. 2023).

use std::path::Path;

use anyhow::{Context, Result, ensure};
use candle_core::{Device, Tensor};
use image::RgbImage;
use serde_json::{Value, json};

use super::vit::{Design, Layout, Readout, SIDE, Vit, WIDTH};
use super::{IMAGENET, Network, Store};
use crate::engine::{Activation, Engine};
use crate::eval::resize::bicubic_crop;
use crate::eval::{Metric, Prepared};

const CLIP: Design = Design {
    layout: Layout::Timm,
    patch: 16,
    normalisation: [[0.48145466, 0.4578275, 0.40821073], [0.26862954, 0.2613026, 0.2757771]],
    epsilon: 1e-5,
    activation: Activation::Gelu,
    readout: Readout::Projected,
};
const DINO: Design = Design { normalisation: IMAGENET, epsilon: 1e-6, readout: Readout::Class, ..CLIP };

/// The 8-bit square that `metric` reads of a picture, if it is one of these three.
pub fn square(metric: Metric, picture: &RgbImage) -> Option<Vec<u8>> {
    let sides = [picture.width() as usize, picture.height() as usize];
    let with_short_side = |short: usize| sides.map(|side| short * side / sides[0].min(sides[1]));
    let size = match metric {
        Metric::Openclip => with_short_side(SIDE),
        Metric::Dino => with_short_side(256),
        Metric::Dreamsim => [SIDE; 2],
        _ => return None,
    };
    // The square is the middle one. Of two, torchvision takes the one at an even place and transformers the first.
    let middle = |margin: f64| if metric == Metric::Openclip { margin.round_ties_even() } else { margin.floor() };
    Some(bicubic_crop(picture, size, size.map(|side| middle((side - SIDE) as f64 / 2.0) as usize), SIDE))
}

/// DreamSim's low-rank adapter of every block's query, key and value.
pub struct Adapter {
    pub store: Store,
    pub rank: usize,
    pub alpha: f64,
}

/// The rank and alpha of a plain LoRA on `qkv`. Any other kind would need other arithmetic.
fn read_settings(text: &str) -> Result<(usize, f64)> {
    let settings: Value = serde_json::from_str(text)?;
    let targets = &settings["target_modules"];
    ensure!(*targets == json!(["qkv"]), "it adapts {targets}, and only [\"qkv\"] is supported");
    for key in ["use_rslora", "use_dora", "fan_in_fan_out", "rank_pattern", "alpha_pattern", "modules_to_save", "bias"]
    {
        let unset = [Value::Null, json!(false), json!({}), json!("none")];
        ensure!(unset.contains(&settings[key]), "it sets {key}, which is not supported");
    }
    let rank = settings["r"].as_u64().filter(|&rank| rank > 0).context("it has no rank `r`")?;
    Ok((rank.try_into()?, settings["lora_alpha"].as_f64().context("it has no `lora_alpha`")?))
}

impl Adapter {
    pub fn open(settings: &Path, weights: &Path) -> Result<Self> {
        let read = crate::files::read_text(settings).and_then(|text| read_settings(&text));
        let (rank, alpha) = read.with_context(|| format!("cannot use {}", settings.display()))?;
        Ok(Self { store: Store::open(weights, &["base_model.model.extractor_list."])?, rank, alpha })
    }

    fn change(&self, backbone: usize, block: usize) -> Result<Tensor> {
        let name = |factor| format!("{backbone}.model.blocks.{block}.attn.qkv.lora_{factor}.weight");
        let (b, a) =
            (self.store.get(&name("B"), &[3 * WIDTH, self.rank])?, self.store.get(&name("A"), &[self.rank, WIDTH])?);
        Ok((b * (self.alpha / self.rank as f64))?.matmul(&a)?)
    }
}

/// One or more backbones whose embeddings are joined.
pub struct Embedder {
    metric: Metric,
    backbones: Vec<Vit>,
}

impl Embedder {
    pub fn openclip(engine: &Engine, store: &Store) -> Result<Self> {
        let design = Design { layout: Layout::OpenClip, patch: 32, ..CLIP };
        Ok(Self { metric: Metric::Openclip, backbones: vec![Vit::new(engine, store, design, |_| Ok(None))?] })
    }

    pub fn dino(engine: &Engine, store: &Store) -> Result<Self> {
        let design = Design { layout: Layout::Dinov2, patch: 14, readout: Readout::Mean, ..DINO };
        Ok(Self { metric: Metric::Dino, backbones: vec![Vit::new(engine, store, design, |_| Ok(None))?] })
    }

    /// The ensemble of DINO, CLIP and OpenCLIP, whose weights `open` gives by index.
    pub fn dreamsim(engine: &Engine, open: impl Fn(usize) -> Result<Store>, adapter: &Adapter) -> Result<Self> {
        let designs = [DINO, Design { activation: Activation::QuickGelu, ..CLIP }, CLIP].into_iter().enumerate();
        let load =
            |(index, design)| Vit::new(engine, &open(index)?, design, |block| adapter.change(index, block).map(Some));
        Ok(Self { metric: Metric::Dreamsim, backbones: designs.map(load).collect::<Result<_>>()? })
    }
}

impl Network for Embedder {
    fn batch(&self, _: &Prepared) -> Result<usize> {
        self.backbones[0].batch()
    }

    fn features(&self, pictures: &[&Prepared]) -> Result<Vec<Tensor>> {
        let squares = pictures.iter().map(|picture| picture.squares.get(&self.metric).map(Vec::as_slice));
        let squares = squares.collect::<Option<Vec<_>>>().context("a picture was prepared for other metrics")?;
        let parts = self.backbones.iter().map(|backbone| backbone.embed(&squares)).collect::<Result<Vec<_>>>()?;
        let joined = Tensor::cat(&parts, 1)?.to_device(&Device::Cpu)?;
        Ok(vec![if self.metric == Metric::Dreamsim { joined.broadcast_sub(&joined.mean_keepdim(1)?)? } else { joined }])
    }

    fn compare(&self, prediction: &[Tensor], truth: &[Tensor]) -> Result<f64> {
        let (x, y) = (prediction[0].flatten_all()?.to_vec1::<f32>()?, truth[0].flatten_all()?.to_vec1::<f32>()?);
        let dot = |x: &[f32], y: &[f32]| x.iter().zip(y).map(|(&x, &y)| f64::from(x) * f64::from(y)).sum::<f64>();
        let cosine = dot(&x, &y) / (dot(&x, &x) * dot(&y, &y)).sqrt();
        Ok(if self.metric == Metric::Dreamsim { 1.0 - cosine } else { (cosine + 1.0) / 2.0 })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_plain_adapter_is_accepted() {
        let read = |more: &str| {
            read_settings(&format!(r#"{{"r": 16, "lora_alpha": 0.5, "target_modules": ["qkv"], {more}}}"#))
        };
        assert_eq!(read(r#""bias": "none", "rank_pattern": {}, "use_dora": false"#).unwrap(), (16, 0.5));
        for more in [r#""use_rslora": true"#, r#""bias": "all""#, r#""target_modules": ["proj"]"#, r#""r": 0"#] {
            assert!(read(more).is_err(), "{more}");
        }
    }
}
