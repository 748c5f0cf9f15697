//! `detfill convert`.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use detfill::checkpoint::{Description, Model, NumberFormat};
use detfill::data::{Domain, Hint};

use super::console;

/// Write a model's weights as a safetensors file that describes itself
#[derive(clap::Args)]
#[command(after_help = "Example:\n  detfill convert last_model.pth mine.safetensors --size 256 --hint dot")]
pub struct Args {
    /// A .pth or .safetensors file, `mini`, a released name, or hf://owner/repo/file
    model: String,
    /// The .safetensors file to write
    out: PathBuf,
    /// The side of the pictures that it was trained on [default: the model's]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..))]
    size: Option<u32>,
    /// The hints that it was trained on [default: the model's]
    #[arg(long)]
    hint: Option<Hint>,
    /// The pictures that it was trained on [default: the model's]
    #[arg(long)]
    domain: Option<Domain>,
    /// How to store the numbers
    #[arg(long, default_value = "f32")]
    dtype: NumberFormat,
    /// Replace OUT if it exists
    #[arg(long)]
    force: bool,
}

pub fn run(args: Args, _: &super::Global) -> Result<()> {
    let Args { model, out, size, hint, domain, dtype, force } = args;
    let shown = out.display();
    ensure!(out.extension().is_some_and(|end| end == "safetensors"), "{shown} should end in .safetensors");
    ensure!(force || !out.exists(), "{shown} exists; give another name, or --force to replace it");
    let model = Model::load(&model, &super::fetch::fetcher()?)?;
    Description { size, hint, domain }.or(model.description).save(&out, &model.weights, dtype)?;
    console::print(format!("{shown}: {}, {} parameters", model.architecture, model.architecture.parameter_count()))
}
