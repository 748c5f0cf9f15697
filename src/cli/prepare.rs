//! `detfill prepare`.

/// Not built yet
#[derive(clap::Args)]
pub struct Args {}

pub fn run(_: Args, _: &super::Global) -> anyhow::Result<()> {
    anyhow::bail!("`prepare` is not built yet")
}
