//! `detfill hints`.

use std::path::{self, PathBuf};

use anyhow::{Result, bail, ensure};
use detfill::data::{Hint, Ratio};
use detfill::hints::batch::{self, Batch, Job};
use detfill::hints::{DotMethod, Felzenszwalb, Options, PathMethod, Quickshift, Segmenter, Slic};

use super::console;

/// Make deterministic colour hints from pictures, as `hintauc generate` does
#[derive(clap::Args)]
#[command(
    rename_all = "snake_case",
    after_help = "Examples:\n  detfill hints picture.png --ratio 0.1 --preview\n  detfill hints pictures -o hints/"
)]
pub struct Args {
    /// Colour pictures, or folders of them
    #[arg(required = true, value_name = "PICTURE|FOLDER")]
    inputs: Vec<PathBuf>,
    /// How one picture's file names begin, or a folder (ending in /) [default: beside each picture]
    #[arg(short, long, visible_alias = "out", value_name = "STEM|FOLDER/")]
    out_stem: Option<PathBuf>,
    /// The side of the maps
    #[arg(long, default_value_t = Options::default().size)]
    size: u32,
    /// Also write the hints of this share of the regions, largest first; several are separated by commas
    #[arg(long, value_delimiter = ',', allow_negative_numbers = true)]
    ratio: Vec<Ratio>,
    /// The kind of hint that --ratio writes
    #[arg(long, alias = "hint-type", alias = "hint", default_value_t)]
    hint_type: Hint,
    /// Accepted for hintauc's sake: equal areas always go by ascending label
    #[arg(long, alias = "tie-break", value_parser = ["default", "stable"])]
    tie_break: Option<String>,
    /// Take the regions from this picture, one colour each, instead of segmenting
    #[arg(long, alias = "region-map", value_name = "FILE", conflicts_with = "Segmentation")]
    region_map: Option<PathBuf>,
    /// Also write one sheet to look at: picture, regions, scribbles, dots
    #[arg(long)]
    preview: bool,
    /// Name each picture as it is finished
    #[arg(short, long)]
    verbose: bool,
    #[command(flatten)]
    method: Method,
}

/// How hints are made; `prepare` takes these too.
#[derive(clap::Args)]
#[command(rename_all = "snake_case")]
pub struct Method {
    /// How a region's scribble is found
    #[arg(long, alias = "path-method", value_enum, default_value_t)]
    path_method: PathMethod,
    /// Where a region's dot goes
    #[arg(long, alias = "dot-method", value_enum, default_value_t)]
    dot_method: DotMethod,
    #[command(flatten)]
    segmentation: Segmentation,
}

#[derive(clap::Args)]
#[command(rename_all = "snake_case", next_help_heading = "Segmentation")]
struct Segmentation {
    /// What cuts a picture into segments [default: felzenszwalb]
    #[arg(long, value_parser = ["felzenszwalb", "slic", "quickshift"])]
    segmenter: Option<String>,
    /// felzenszwalb: higher values give larger segments [default: 100]
    #[arg(long)]
    scale: Option<f64>,
    /// felzenszwalb: the least pixels in a segment [default: 100]
    #[arg(long, alias = "min-size")]
    min_size: Option<u32>,
    /// felzenszwalb, slic: the width of the blur [default: 0.5, 1]
    #[arg(long)]
    sigma: Option<f64>,
    /// slic: about how many segments to make [default: 290]
    #[arg(long, alias = "n-segments")]
    n_segments: Option<u32>,
    /// slic: higher values give squarer segments [default: 10]
    #[arg(long)]
    compactness: Option<f64>,
    /// quickshift: the width of the density kernel [default: 3]
    #[arg(long, alias = "kernel-size")]
    kernel_size: Option<f64>,
    /// quickshift: the longest link between pixels [default: 6]
    #[arg(long, alias = "max-dist")]
    max_dist: Option<f64>,
    /// quickshift: the weight of colour against position [default: 0.5]
    #[arg(long, alias = "color-ratio")]
    color_ratio: Option<f64>,
}

impl Method {
    pub fn options(self, size: u32) -> Result<Options> {
        let Self { path_method, dot_method, segmentation } = self;
        Ok(Options { size, segmenter: segmentation.segmenter()?, path_method, dot_method })
    }
}

impl Segmentation {
    /// The chosen segmenter takes its flags. One that is left over belongs to another, and is refused.
    fn segmenter(mut self) -> Result<Segmenter> {
        macro_rules! take {
            ($kind:ident: $($flag:ident),*) => {
                Segmenter::$kind($kind { $($flag: self.$flag.take().unwrap_or($kind::default().$flag)),* })
            };
        }
        let name = self.segmenter.as_deref().unwrap_or("felzenszwalb");
        let segmenter = match name {
            "slic" => take!(Slic: n_segments, compactness, sigma),
            "quickshift" => take!(Quickshift: kernel_size, max_dist, color_ratio),
            _ => take!(Felzenszwalb: scale, sigma, min_size),
        };
        macro_rules! refuse {
            ($($flag:ident),*) => {$(
                ensure!(self.$flag.is_none(), "--{} is no parameter of {name}; see --segmenter", stringify!($flag));
            )*};
        }
        refuse!(scale, min_size, sigma, n_segments, compactness, kernel_size, max_dist, color_ratio);
        Ok(segmenter)
    }
}

pub fn run(args: Args, _: &super::Global) -> Result<()> {
    let single = matches!(&args.inputs[..], [input] if !input.is_dir());
    ensure!(single || args.region_map.is_none(), "--region_map belongs to one picture; give one at a time");
    let jobs = match args.out_stem {
        Some(stem) if single && stem.file_name().is_some() && !stem.to_string_lossy().ends_with(path::is_separator) => {
            vec![Job { picture: args.inputs[0].clone(), stem }]
        }
        folder => batch::jobs(&args.inputs, folder.as_deref())?,
    };
    let batch = Batch {
        options: args.method.options(args.size)?,
        region_map: args.region_map,
        ratios: args.ratio,
        hint: args.hint_type,
        preview: args.preview,
    };
    let bar = console::bar("hints", jobs.len() as u64);
    let mut results = batch.run(&jobs, |job| {
        if args.verbose {
            bar.suspend(|| console::note(job.picture.display()));
        }
        bar.inc(1);
    })?;
    drop(bar);
    if single {
        return console::print_json(&results.remove(0)?);
    }
    let skip = |error| console::note(format_args!("skipped: {error:#}"));
    let reports: Vec<_> = results.into_iter().filter_map(|result| result.map_err(skip).ok()).collect();
    console::print_json(&reports)?;
    if reports.len() < jobs.len() {
        bail!("{} of {} pictures got no hints; the reasons are above", jobs.len() - reports.len(), jobs.len());
    }
    Ok(())
}
