//! `detfill export`.

use std::path::PathBuf;

use anyhow::Result;
use detfill::checkpoint::Description;

use super::sample::options::{DataOptions, GridOptions};
use super::{Global, console, sample};

/// Write the line art and hints of every ratio as pictures, for a model in any language
///
/// Each picture is <id>.image.png in line_art/<source>, hint_mask/<ratio>, hint_colour/<ratio> and truth. Have the
/// model write RESULTS/<source>/<ratio>/<id>.image.png, then score that with `hauc --results` or `curve`.
#[derive(clap::Args)]
#[command(after_help = "Example:
  detfill export inputs --data ROOT
  detfill hauc --results RESULTS --data ROOT --metrics paper")]
pub struct Args {
    /// A new folder for the pictures
    out: PathBuf,
    #[command(flatten)]
    grid: GridOptions,
    #[command(flatten)]
    data: DataOptions,
}

pub fn run(args: Args, _: &Global) -> Result<()> {
    let plan = args.data.plan(args.data.config()?.as_ref(), Description::default(), args.grid.ratios()?)?;
    detfill::run::export(&plan, &args.out, &mut sample::progress("exporting"))?;
    let (pictures, ratios) = (plan.items.len(), plan.ratios.len());
    console::print(format!("{pictures} pictures at {ratios} ratios are in {}", args.out.display()))
}
