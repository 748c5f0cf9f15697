//! One ViT-Base for five backbones. They differ in their files' names and in the few choices of a [`Design`].

use anyhow::Result;
use candle_core::{DType, Device, Tensor};

use super::ops::LayerNorm;
use super::{Normalisation, Store};
use crate::engine::{Activation, Conv, Engine, Features, Filter, HEAD_WIDTH, Resample};
use crate::eval::resize::cubic;

/// The side of the pictures that it reads.
pub const SIDE: usize = 224;
pub const WIDTH: usize = 768;
const HIDDEN: usize = 3072;
const DEPTH: usize = 12;
const PROJECTED: usize = 512;
/// The side of DINOv2's table of positions.
const DINOV2_GRID: usize = 37;

/// Whose names a file uses.
#[derive(Clone, Copy, PartialEq)]
pub enum Layout {
    /// timm's, which DreamSim's files share.
    Timm,
    /// OpenCLIP's: no bias on the patches.
    OpenClip,
    /// Those of transformers' DINOv2: separate query, key and value, scaled branches, and a larger table of positions.
    Dinov2,
}

/// What becomes the embedding.
#[derive(Clone, Copy, PartialEq)]
pub enum Readout {
    /// The class token as the last block leaves it.
    Class,
    /// The class token, normalised and projected. These are the CLIP towers, which also normalise before the blocks.
    Projected,
    /// The mean of all tokens, normalised.
    Mean,
}

/// What tells one backbone from another.
#[derive(Clone, Copy)]
pub struct Design {
    pub layout: Layout,
    pub patch: usize,
    pub normalisation: Normalisation,
    pub epsilon: f32,
    pub activation: Activation,
    pub readout: Readout,
}

struct Block {
    norms: [LayerNorm; 2],
    qkv: Filter,
    mix: Filter,
    widen: Filter,
    narrow: Filter,
}

/// A loaded backbone.
pub struct Vit {
    engine: Engine,
    design: Design,
    patches: Filter,
    /// What is added to each token's projected patch: its position, and the class token or the patches' bias.
    offsets: Tensor,
    first_norm: Option<LayerNorm>,
    blocks: Vec<Block>,
    last_norm: Option<LayerNorm>,
    projection: Option<Filter>,
}

/// The matrix that resamples an axis by PyTorch's plain bicubic rule.
fn bicubic_matrix(inputs: usize, outputs: usize) -> Result<Tensor> {
    let mut matrix = vec![0f32; outputs * inputs];
    for (output, row) in matrix.chunks_mut(inputs).enumerate() {
        let centre = (output as f64 + 0.5) * inputs as f64 / outputs as f64 - 0.5;
        for tap in [-1.0, 0.0, 1.0, 2.0].map(|offset| centre.floor() + offset) {
            row[(tap as usize).min(inputs - 1)] += cubic(centre - tap, -0.75) as f32;
        }
    }
    Ok(Tensor::from_vec(matrix, (outputs, inputs), &Device::Cpu)?)
}

struct Loader<'a> {
    engine: &'a Engine,
    store: &'a Store,
    design: Design,
}

impl Loader<'_> {
    /// The one of `names` that this file's layout uses.
    fn pick<'n>(&self, names: [&'n str; 3]) -> &'n str {
        names[self.design.layout as usize]
    }

    fn norm(&self, name: &str) -> Result<LayerNorm> {
        let (weight, bias) = self.store.layer(name, &[WIDTH])?;
        Ok(LayerNorm {
            weight: self.engine.upload(&weight)?,
            bias: self.engine.upload(&bias)?,
            epsilon: self.design.epsilon,
        })
    }

    fn pack(&self, (weight, bias): (Tensor, Tensor)) -> Result<Filter> {
        self.engine.pack(Filter::new(weight, bias)?)
    }

    fn unbiased(&self, weight: Tensor) -> Result<Filter> {
        let bias = Tensor::zeros(weight.dim(0)?, DType::F32, &Device::Cpu)?;
        self.pack((weight, bias))
    }

    /// The patches' filter, which reads a patch's pixels in a row, and the tokens' offsets.
    fn embedding(&self) -> Result<(Filter, Tensor)> {
        let (store, patch, grid) = (self.store, self.design.patch, SIDE / self.design.patch);
        let (shape, tokens) = ([WIDTH, 3, patch, patch], grid * grid + 1);
        let ((weight, bias), class, positions) = match self.design.layout {
            Layout::Timm => (
                store.layer("patch_embed.proj", &shape)?,
                store.get("cls_token", &[1, 1, WIDTH])?,
                store.get("pos_embed", &[1, tokens, WIDTH])?.squeeze(0)?,
            ),
            Layout::OpenClip => (
                (store.get("conv1.weight", &shape)?, Tensor::zeros(WIDTH, DType::F32, &Device::Cpu)?),
                store.get("class_embedding", &[WIDTH])?,
                store.get("positional_embedding", &[tokens, WIDTH])?,
            ),
            Layout::Dinov2 => {
                let (side, resample) = (DINOV2_GRID, bicubic_matrix(DINOV2_GRID, grid)?);
                let table = store.get("embeddings.position_embeddings", &[1, side * side + 1, WIDTH])?.squeeze(0)?;
                let rows = resample.matmul(&table.narrow(0, 1, side * side)?.reshape((side, ()))?)?;
                let both = resample.broadcast_matmul(&rows.reshape((grid, side, WIDTH))?)?.flatten_to(1)?;
                (
                    store.layer("embeddings.patch_embeddings.projection", &shape)?,
                    store.get("embeddings.cls_token", &[1, 1, WIDTH])?,
                    Tensor::cat(&[table.narrow(0, 0, 1)?, both], 0)?,
                )
            }
        };
        let own = Tensor::cat(&[class.reshape((1, WIDTH))?, bias.broadcast_left(tokens - 1)?], 0)?;
        Ok((self.unbiased(weight.permute((0, 2, 3, 1))?.flatten_from(1)?)?, self.engine.upload(&(own + positions)?)?))
    }

    fn block(&self, index: usize, qkv_change: Option<Tensor>) -> Result<Block> {
        let block = format!("{}.{index}", self.pick(["blocks", "transformer.resblocks", "encoder.layer"]));
        let (store, name) = (self.store, |names| format!("{block}.{}", self.pick(names)));
        let (weight, bias) = match self.design.layout {
            Layout::Timm => store.layer(&format!("{block}.attn.qkv"), &[3 * WIDTH, WIDTH])?,
            Layout::OpenClip => (
                store.get(&format!("{block}.attn.in_proj_weight"), &[3 * WIDTH, WIDTH])?,
                store.get(&format!("{block}.attn.in_proj_bias"), &[3 * WIDTH])?,
            ),
            Layout::Dinov2 => {
                let part = |part| store.layer(&format!("{block}.attention.attention.{part}"), &[WIDTH, WIDTH]);
                let (q, k, v) = (part("query")?, part("key")?, part("value")?);
                (Tensor::cat(&[q.0, k.0, v.0], 0)?, Tensor::cat(&[q.1, k.1, v.1], 0)?)
            }
        };
        let weight = qkv_change.map_or(Ok(weight.clone()), |change| weight + change)?;
        // Files stack all queries, all keys, all values; the engine wants them head by head.
        let by_head = |x: Tensor| x.reshape((3, WIDTH / HEAD_WIDTH, ()))?.transpose(0, 1)?.reshape(x.shape());
        // A layer that ends a branch, with the branch's scale folded in.
        let last = |names, inputs: usize, scale: &str| {
            let (weight, bias) = store.layer(&name(names), &[WIDTH, inputs])?;
            if self.design.layout != Layout::Dinov2 {
                return self.pack((weight, bias));
            }
            let scale = store.get(&format!("{block}.{scale}.lambda1"), &[WIDTH])?;
            self.pack((weight.broadcast_mul(&scale.unsqueeze(1)?)?, (bias * scale)?))
        };
        Ok(Block {
            norms: [self.norm(&name(["norm1", "ln_1", "norm1"]))?, self.norm(&name(["norm2", "ln_2", "norm2"]))?],
            qkv: self.pack((by_head(weight)?, by_head(bias)?))?,
            mix: last(["attn.proj", "attn.out_proj", "attention.output.dense"], WIDTH, "layer_scale1")?,
            widen: self.pack(store.layer(&name(["mlp.fc1", "mlp.c_fc", "mlp.fc1"]), &[HIDDEN, WIDTH])?)?,
            narrow: last(["mlp.fc2", "mlp.c_proj", "mlp.fc2"], HIDDEN, "layer_scale2")?,
        })
    }
}

impl Vit {
    /// Loads a backbone. `qkv_change` gives what an adapter adds to a block's stacked query, key and value weights.
    pub fn new(
        engine: &Engine,
        store: &Store,
        design: Design,
        qkv_change: impl Fn(usize) -> Result<Option<Tensor>>,
    ) -> Result<Self> {
        let (load, is_clip) = (Loader { engine, store, design }, design.readout == Readout::Projected);
        let (patches, offsets) = load.embedding()?;
        let last_norm = || load.norm(load.pick(["norm", "ln_post", "layernorm"]));
        Ok(Self {
            engine: engine.clone(),
            design,
            patches,
            offsets,
            // DreamSim's files keep this norm under the name of a dropout.
            first_norm: is_clip.then(|| load.norm(load.pick(["pos_drop", "ln_pre", ""]))).transpose()?,
            blocks: (0..DEPTH).map(|index| load.block(index, qkv_change(index)?)).collect::<Result<_>>()?,
            last_norm: (design.readout != Readout::Class).then(last_norm).transpose()?,
            projection: is_clip.then(|| load.unbiased(store.get("proj", &[WIDTH, PROJECTED])?.t()?)).transpose()?,
        })
    }

    /// How many pictures to take at once: on a CPU, enough that reading the weights costs little beside using them.
    pub fn batch(&self) -> Result<usize> {
        let tokens = self.offsets.dim(0)?;
        Ok(self.engine.batch(tokens * (HIDDEN + 3 * WIDTH))?.preferred.max(1024usize.div_ceil(tokens)))
    }

    /// N x 1 x tokens x pixels of a patch. The class token's patch is zero.
    fn patches_of(&self, squares: &[&[u8]]) -> Result<Features> {
        let (patch, [mean, deviation]) = (self.design.patch, self.design.normalisation);
        let levels: [[f32; 256]; 3] =
            [0, 1, 2].map(|c| std::array::from_fn(|v| (v as f32 / 255.0 - mean[c]) / deviation[c]));
        let (grid, mut pixels) = (SIDE / patch, Vec::with_capacity(squares.len() * (SIDE * SIDE + patch * patch)));
        for square in squares {
            pixels.resize(pixels.len() + patch * patch, [0.0; 3]);
            for (token, y) in (0..grid * grid).flat_map(|token| (0..patch).map(move |y| (token, y))) {
                let row =
                    &square.as_chunks::<3>().0[(token / grid * patch + y) * SIDE + token % grid * patch..][..patch];
                pixels.extend(row.iter().map(|pixel| [0, 1, 2].map(|c| levels[c][usize::from(pixel[c])])));
            }
        }
        let shape = (squares.len(), 1, grid * grid + 1, 3 * patch * patch);
        self.engine.adopt(&Tensor::from_vec(pixels.into_flattened(), shape, self.engine.device())?)
    }

    /// The embeddings, N x values, of 8-bit RGB squares of [`SIDE`] pixels.
    pub fn embed(&self, squares: &[&[u8]]) -> Result<Tensor> {
        let engine = &self.engine;
        let normed = |x: &Features, norm: &LayerNorm| engine.adopt(&norm.apply(&x.tensor()?)?);
        let perhaps_normed =
            |x: Features, norm: &Option<_>| norm.as_ref().map_or(Ok(x.clone()), |norm| normed(&x, norm));
        let add = |filter, x: &Features, to: &Features| engine.conv(&Conv::new(filter, &[x]).plus(to, Resample::Same));

        let offsets = engine.adopt(&self.offsets.broadcast_left((squares.len(), 1))?)?;
        let mut x = perhaps_normed(add(&self.patches, &self.patches_of(squares)?, &offsets)?, &self.first_norm)?;
        for (index, block) in self.blocks.iter().enumerate() {
            let qkv = engine.conv(&Conv::new(&block.qkv, &[&normed(&x, &block.norms[0])?]))?;
            let mut attended = engine.attention(&qkv)?;
            if index + 1 == DEPTH && self.design.readout != Readout::Mean {
                let class = |x: &Features| engine.adopt(&x.tensor()?.narrow(2, 0, 1)?);
                (x, attended) = (class(&x)?, class(&attended)?);
            }
            x = add(&block.mix, &attended, &x)?;
            let widen = Conv::new(&block.widen, &[&normed(&x, &block.norms[1])?]).then(self.design.activation);
            x = add(&block.narrow, &engine.conv(&widen)?, &x)?;
        }
        x = perhaps_normed(x, &self.last_norm)?;
        if let Some(projection) = &self.projection {
            x = engine.conv(&Conv::new(projection, &[&x]))?;
        }
        Ok(x.tensor()?.squeeze(1)?.mean(1)?)
    }
}
