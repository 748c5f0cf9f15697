//! `detfill fetch`.

use std::sync::Mutex;

use anyhow::Result;
use detfill::fetch::{Event, Fetcher, Settings};
use indicatif::ProgressBar;

use super::console;

/// Not built yet
#[derive(clap::Args)]
pub struct Args {}

pub fn run(_: Args, _: &super::Global) -> Result<()> {
    fetcher()?;
    anyhow::bail!("`fetch` is not built yet")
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
