//! `detfill fetch`.

/// Not built yet
#[derive(clap::Args)]
pub struct Args {}

pub fn run(_: Args, _: &super::Global) -> anyhow::Result<()> {
    anyhow::bail!("`fetch` is not built yet")
}
