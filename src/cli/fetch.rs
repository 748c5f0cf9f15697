//! `detfill fetch`.

use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::{Context, Result, ensure};
use detfill::data::Item;
use detfill::eval::{Metric, weights};
use detfill::fetch::{Danbooru, Event, Fetcher, Release, Settings, TEST_IDS};
use detfill::files;
use indicatif::ProgressBar;

use super::console;

/// Download released models, the paper's test data and the metrics' weights; without names, list them
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  detfill fetch scribble paper test-split --data testset\n  \
                        detfill fetch examples --data examples")]
pub struct Args {
    /// Models, data and metrics, by name
    names: Vec<String>,
    /// The data root to lay data out in
    #[arg(long, value_name = "ROOT")]
    data: Option<PathBuf>,
    /// The Danbooru ids for `originals`, one a line [default: ROOT/test_image_ids.txt, which `hints` brings]
    #[arg(long, value_name = "FILE")]
    ids: Option<PathBuf>,
    /// Fetch only the first N originals, in the order of their names
    #[arg(long, value_name = "N")]
    limit: Option<std::num::NonZeroUsize>,
}

/// Names that stand for several.
const GROUPS: [(&str, &[&str]); 2] = [
    ("line-art", &["pysimp", "xdog", "sketchkeras"]),
    ("test-split", &["hints", "pysimp", "xdog", "sketchkeras", "originals"]),
];

enum Job<'a> {
    Model(&'static Release),
    Metrics(Vec<Metric>),
    Inception,
    Archive(&'static Release, &'a Path),
    Originals(&'a Path),
}

impl Args {
    fn job(&self, name: &str) -> Result<Job<'_>> {
        let root = || self.data.as_deref().with_context(|| format!("`{name}` goes into a data root; add --data ROOT"));
        let unknown =
            || format!("nothing is named `{name}`; `detfill fetch` lists the names, and a root follows --data");
        Ok(match (Release::named(name), Release::archives().find(|archive| archive.name == name), name) {
            (Some(model), ..) => Job::Model(model),
            (_, Some(archive), _) => Job::Archive(archive, root()?),
            (.., "originals") => Job::Originals(root()?),
            (.., "fid" | "kid") => Job::Inception,
            _ => Job::Metrics(Metric::parse_list(&[name]).ok().with_context(unknown)?),
        })
    }

    fn originals(&self, fetcher: &Fetcher, root: &Path) -> Result<String> {
        let list = self.ids.clone().unwrap_or(root.join(TEST_IDS));
        let items = files::read_text(&list).and_then(|text| Item::parse_list(&text));
        let mut items = items.with_context(|| format!("cannot read ids from {} (see --ids)", list.display()))?;
        ensure!(!items.is_empty(), "{} lists no ids; write one a line", list.display());
        items.sort_by_key(Item::file_name);
        items.truncate(self.limit.map_or(usize::MAX, Into::into));
        let missing = fetcher.originals(&Danbooru::from_env()?, &items, root)?.len();
        ensure!(missing < items.len(), "none of the {} posts in {} can be had", items.len(), list.display());
        Ok(format!("originals: {} of {} pictures in {}", items.len() - missing, items.len(), root.display()))
    }
}

fn listing() -> String {
    let line = |name: &str, size: &str, about: &str| format!("  {name:<22}{size:>8}  {about}\n");
    let describe = |release: &Release| line(&release.name, &release.size, &release.about);
    let models: String = Release::all().map(describe).collect();
    let mut data: String = Release::archives().map(describe).collect();
    data += &line("originals", "", "the test split's colour pictures, from Danbooru at one a second");
    data.extend(GROUPS.map(|(name, members)| line(name, "", &members.join(" "))));
    let metrics: Vec<_> = Metric::ALL.into_iter().filter(|metric| metric.needs_weights()).map(Metric::name).collect();
    let metrics = metrics.join(" ") + " fid kid; paper for the paper's";
    format!("Models\n{models}\nData, with --data ROOT\n{data}\nWeights of metrics\n  {metrics}")
}

pub fn run(args: Args, _: &super::Global) -> Result<()> {
    let fetcher = fetcher()?;
    if args.names.is_empty() {
        return console::print(format!("{}\n\nThe cache is {}", listing(), fetcher.cache().display()));
    }
    let expand = |name| GROUPS.iter().find(|group| group.0 == name).map_or(vec![name], |group| group.1.to_vec());
    let names = args.names.iter().map(String::as_str).flat_map(expand);
    let mut jobs = names.map(|name| args.job(name)).collect::<Result<Vec<_>>>()?;
    // The originals come last: their ids arrive with the hints.
    jobs.sort_by_key(|job| matches!(job, Job::Originals(_)));
    let has_originals = matches!(jobs.last(), Some(Job::Originals(_)));
    ensure!(has_originals || (args.ids.is_none() && args.limit.is_none()), "--ids and --limit are for `originals`");
    let show = |path: PathBuf| console::print(path.display());
    jobs.into_iter().try_for_each(|job| match job {
        Job::Model(release) => show(fetcher.released(release)?),
        Job::Inception => show(weights::inception(&fetcher)?),
        Job::Metrics(metrics) => metrics
            .into_iter()
            .try_for_each(|metric| weights::of_metric(metric, &fetcher)?.into_iter().try_for_each(show)),
        Job::Archive(release, root) => {
            console::print(format!("{}: {} files in {}", release.name, fetcher.install(release, root)?, root.display()))
        }
        Job::Originals(root) => console::print(args.originals(&fetcher, root)?),
    })
}

/// A fetcher set up from the environment, which shows its progress and notes on standard error.
pub fn fetcher() -> Result<Fetcher> {
    let shown = Mutex::new(None::<ProgressBar>);
    Ok(Fetcher::new(Settings::from_env()?, move |event| {
        let mut shown = shown.lock().expect("drawing does not panic");
        match (event, &*shown) {
            (Event::Progress { name, done, total }, _) => {
                let bar = shown.get_or_insert_with(|| console::bar("fetching", 0).with_message(name.to_owned()));
                bar.set_length(total.unwrap_or(done));
                bar.set_position(done);
            }
            (Event::Finished, _) => *shown = None,
            (Event::Note(text), Some(bar)) => bar.suspend(|| console::note(text)),
            (Event::Note(text), None) => console::note(text),
        }
    }))
}
