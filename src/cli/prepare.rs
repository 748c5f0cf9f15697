//! `detfill prepare`.

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use clap::ValueEnum;
use detfill::data::{Domain, Source};
use detfill::prepare::{Reason, Settings, Shares, Summary, prepare};

use super::console;

/// Turn a folder of pictures into a data root for `sample`, `hauc` and `train`
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  detfill prepare pictures data --split 90,5,5\n  \
                        detfill prepare pictures data --line-art pysimp=drawings")]
pub struct Args {
    /// A folder of colour pictures, with any subfolders
    pictures: PathBuf,
    /// The root to make; repeating the command finishes or extends it
    root: PathBuf,
    /// The side of the originals and the line art
    #[arg(long, default_value_t = 512)]
    size: u32,
    /// Decides the line art's blur and the split
    #[arg(long, default_value_t = super::SEED)]
    seed: u64,
    /// Write split lists with these shares, such as 90,5,5
    #[arg(long, value_name = "TRAIN,VALID,TEST")]
    split: Option<Shares>,
    /// Bring in line art named like the pictures, as the source pysimp, xdog or sketchkeras
    #[arg(long, value_name = "SOURCE=FOLDER", value_parser = source_and_folder)]
    line_art: Vec<(Source, PathBuf)>,
    /// The kind of pictures, which decides how line art is named
    #[arg(long, default_value_t)]
    domain: Domain,
    /// Prepare pictures that have no colour too
    #[arg(long)]
    keep_grey: bool,
    /// Print the summary as JSON, with every skipped file
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    method: super::hints::Method,
}

fn source_and_folder(text: &str) -> Result<(Source, PathBuf)> {
    let (name, folder) = text.split_once('=').context("write the source before the folder, as in pysimp=drawings")?;
    let source = Source::from_str(name, true).map_err(|_| anyhow!("`{name}` is not pysimp, xdog or sketchkeras"))?;
    Ok((source, folder.into()))
}

pub fn run(args: Args, _: &super::Global) -> Result<()> {
    let Args { pictures, root, size, seed, split, line_art, domain, keep_grey, json, method } = args;
    for (at, (source, _)) in line_art.iter().enumerate() {
        ensure!(line_art[..at].iter().all(|other| other.0 != *source), "--line-art names {source} twice; give it once");
    }
    let settings = Settings { size, seed, domain, hints: method.options(64)?, line_art, split, keep_grey };
    let bar = console::bar("prepare", 1);
    let summary = prepare(&pictures, &root, &settings, |total| {
        bar.set_length(total as u64);
        bar.inc(1);
    })?;
    drop(bar);

    let faults: Vec<_> =
        summary.skipped.iter().filter(|it| matches!(it.reason, Reason::Unreadable | Reason::NoLineArt)).collect();
    faults.iter().for_each(|fault| console::note(format_args!("skipped: {}", fault.message)));
    if json { console::print_json(&summary) } else { console::print(describe(&summary)) }?;
    ensure!(faults.is_empty(), "{} of the files could not be prepared; mend or remove those named above", faults.len());
    ensure!(summary.total > 0, "every picture in {} is grey; --keep-grey prepares them", pictures.display());
    Ok(())
}

fn describe(summary: &Summary) -> String {
    let Summary { prepared, already_there, total, split, skipped } = summary;
    let [unreadable, no_line_art, grey, duplicate] =
        [Reason::Unreadable, Reason::NoLineArt, Reason::Grey, Reason::Duplicate]
            .map(|reason| skipped.iter().filter(|it| it.reason == reason).count());
    let lists = split.map(|[train, valid, test]| format!(" ({train} train, {valid} valid, {test} test)"));
    format!(
        "{prepared} prepared, {already_there} already there, {total} in the root{}\n\
         skipped: {unreadable} unreadable, {grey} grey, {duplicate} duplicate, {no_line_art} without line art",
        lists.unwrap_or_default()
    )
}
