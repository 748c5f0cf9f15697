//! `detfill colorize`.

use std::collections::{HashMap, HashSet};
use std::path::{self, Path, PathBuf};

use anyhow::{Result, ensure};
use detfill::checkpoint::Model;
use detfill::colorize::{self, Canvas, Enlarge, Format, Painter, Settings};
use detfill::data::Hint;
use detfill::engine::Precision;
use detfill::hints::batch;
use detfill::model::Sampler;

use super::{Global, console};

/// Colour your own drawing from your own strokes, at its own size
#[derive(clap::Args)]
#[command(after_help = "Examples:
  detfill colorize drawing.png --hints strokes.png -o coloured.png
  detfill colorize drawing.png --hints strokes.png -o layers.ora --variants 3
  detfill colorize drawings --hints strokes -o coloured")]
pub struct Args {
    /// A drawing, or a folder of them
    line_art: PathBuf,
    /// Strokes of colour on a transparent layer, or painted on a copy of the drawing; or a folder of such files
    #[arg(long, value_name = "STROKES")]
    hints: Option<PathBuf>,
    /// A .png file, an .ora file with layers for Krita and GIMP, or a folder
    #[arg(short, long)]
    out: PathBuf,
    /// The kind of the files in a folder [default: png]
    #[arg(long)]
    format: Option<Format>,
    /// Replace a file even if it is not an untouched result of this command
    #[arg(long)]
    force: bool,
    /// mini (built in), a released name such as scribble, a .safetensors or .pth file, or hf://owner/repo/file
    #[arg(long, default_value = Model::BUILT_IN)]
    model: String,
    /// The seed of the noise
    #[arg(long, value_name = "N", default_value_t = super::SEED)]
    seed: u64,
    /// Try this many seeds, counting up, and put each in its file's name
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u64).range(1..=1000))]
    variants: u64,
    /// Passes of the network, 3 to 1000
    #[arg(long, value_name = "N", default_value_t = Settings::default().steps)]
    steps: usize,
    /// The update rule [default: posterior; paper from 200 steps]
    #[arg(long)]
    sampler: Option<Sampler>,
    /// The number format inside the network
    #[arg(long, value_enum, default_value_t = Settings::default().precision)]
    precision: Precision,
    /// The side of the square that the model works on [default: the model's, else 256]
    #[arg(long)]
    size: Option<u32>,
    /// The kind of hint that the model was trained on [default: the model's, else scribble]
    #[arg(long, value_name = "KIND")]
    hint_type: Option<Hint>,
    /// How the model's picture is brought to the drawing's size
    #[arg(long, value_enum, default_value_t)]
    enlarge: Enlarge,
}

/// A drawing, its strokes, and a seed and a file for each result.
struct Job {
    drawing: PathBuf,
    strokes: Option<PathBuf>,
    results: Vec<(u64, PathBuf)>,
}

pub fn run(args: Args, global: &Global) -> Result<()> {
    let jobs = args.jobs()?;
    let inputs = jobs.iter().flat_map(|job| job.strokes.iter().chain([&job.drawing]));
    let inputs: HashSet<PathBuf> = inputs.filter_map(|path| path.canonicalize().ok()).collect();
    for (_, path) in jobs.iter().flat_map(|job| &job.results) {
        let Ok(real) = path.canonicalize() else { continue };
        ensure!(!inputs.contains(&real), "{} is an input, and is never overwritten; choose another -o", path.display());
        ensure!(
            args.force || colorize::is_result(path),
            "{} exists and may hold your own work; choose another -o, or replace it with --force",
            path.display()
        );
    }

    let Args { size, hint_type: hint, sampler, steps, precision, enlarge, .. } = args;
    let model = Model::load(&args.model, &super::fetch::fetcher()?)?;
    let painter = Painter::new(&model, global.device, Settings { size, hint, sampler, steps, precision, enlarge })?;
    const PARTS: u64 = 10_000;
    let bar = console::bar("colouring", jobs.len() as u64 * args.variants * PARTS);
    let mut failed = 0;
    for job in &jobs {
        let canvas = match Canvas::read(&job.drawing, job.strokes.as_deref()) {
            Err(error) if jobs.len() > 1 => {
                bar.suspend(|| console::note(format_args!("skipped: {error:#}")));
                failed += 1;
                continue;
            }
            canvas => canvas?,
        };
        if job.strokes.is_none() && args.hints.is_some() {
            bar.suspend(|| console::note(format_args!("no strokes are named like {}", job.drawing.display())));
        }
        for (seed, path) in &job.results {
            let colour = painter.paint(&canvas, *seed, &mut |share| bar.inc((share * PARTS as f64) as u64))?;
            colorize::save(path, &canvas, colour, &painter.record(*seed))?;
            bar.suspend(|| console::print(path.display()))?;
        }
    }
    ensure!(failed == 0, "{failed} of {} drawings were not coloured; the reasons are above", jobs.len());
    Ok(())
}

impl Args {
    fn jobs(&self) -> Result<Vec<Job>> {
        let (out, many) = (&self.out, self.line_art.is_dir());
        let into_folder = many || out.is_dir() || out.to_string_lossy().ends_with(path::is_separator);
        let named = Format::of(out);
        ensure!(
            !many || named.is_err() || out.is_dir(),
            "a folder of drawings needs a folder as -o, not {}",
            out.display()
        );
        let format = if into_folder { self.format.unwrap_or(Format::Png) } else { named? };
        ensure!(self.format.is_none_or(|asked| asked == format), "--format disagrees with {}; drop it", out.display());

        // Results and strokes may lie in folders among the drawings.
        let list = |input: &PathBuf| batch::jobs(std::slice::from_ref(input), Some(out));
        let real = |path: &Path| path.canonicalize().ok();
        let inside =
            |folder: &&PathBuf| real(folder).zip(real(&self.line_art)).is_some_and(|(a, b)| a != b && a.starts_with(b));
        let others: Vec<PathBuf> = self.hints.iter().chain([out]).filter(inside).filter_map(|it| real(it)).collect();
        let mut drawings = list(&self.line_art)?;
        drawings.retain(|it| real(&it.picture).is_none_or(|path| !others.iter().any(|other| path.starts_with(other))));
        ensure!(!drawings.is_empty(), "{} holds only strokes and results", self.line_art.display());

        let layers = self.hints.as_ref().filter(|hints| hints.is_dir()).map(list).transpose()?;
        ensure!(!many || layers.is_some() == self.hints.is_some(), "a folder of drawings needs a folder as --hints");
        let layers = layers.map(|all| all.into_iter().map(|it| (it.name(), it.picture)).collect::<HashMap<_, _>>());
        let job = |drawing: batch::Job| {
            let strokes = match &layers {
                Some(layers) => layers.get(&drawing.name()).cloned(),
                None => self.hints.clone(),
            };
            let result = |seed| {
                let mut name = if into_folder { drawing.stem.clone() } else { out.with_extension("") }.into_os_string();
                name.push(if self.variants > 1 { format!("-{seed}.") } else { ".".into() });
                name.push(out.extension().filter(|_| !into_folder).unwrap_or(format.extension().as_ref()));
                (seed, PathBuf::from(name))
            };
            let results = (0..self.variants).map(|variant| result(self.seed.wrapping_add(variant))).collect();
            Job { drawing: drawing.picture, strokes, results }
        };
        Ok(drawings.into_iter().map(job).collect())
    }
}
