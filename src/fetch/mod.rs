//! Downloads and their cache: released models and data, and files of the Hugging Face hub.
//!
//! A [`Fetcher`] hands out local paths and downloads what is missing on the way. A file takes its name only when it is
//! whole and matches its published hash, so whatever has a name in the cache can be used without the network.

mod archive;
mod danbooru;
mod dataset;
mod http;
mod hub;
mod releases;

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, ensure};

pub use archive::unzip_member;
pub use danbooru::Danbooru;
pub use dataset::TEST_IDS;
pub use hub::Hub;
pub use releases::Release;

use crate::files;

/// What a [`Fetcher`] reports while it works.
#[derive(Clone, Copy, Debug)]
pub enum Event<'a> {
    /// A transfer has moved on.
    Progress {
        /// What is being fetched.
        name: &'a str,
        /// How much has arrived.
        done: u64,
        /// How much there is, if the server says.
        total: Option<u64>,
    },
    /// The transfer has ended, well or badly.
    Finished,
    /// Something that the user should know.
    Note(&'a str),
}

/// Where downloads come from and where they go.
#[derive(Clone, Debug)]
pub struct Settings {
    /// The cache folder.
    pub cache: PathBuf,
    /// A server that holds every file that is not on the hub, under the file's own name.
    pub mirror: Option<String>,
    /// A folder whose files stand in for the metrics' published weights, unchecked.
    pub own_weights: Option<PathBuf>,
    /// Never touch the network.
    pub offline: bool,
    /// The Hugging Face hub and its cache.
    pub hub: Hub,
    /// The time between two Danbooru posts, and before a first retry. It doubles with each further retry.
    pub pause: Duration,
}

impl Settings {
    /// Reads `DETFILL_CACHE`, `DETFILL_MIRROR`, `DETFILL_WEIGHTS`, `DETFILL_OFFLINE` and the hub's variables.
    pub fn from_env() -> Result<Self> {
        let cache = path_variable("DETFILL_CACHE").or_else(|| Some(dirs::cache_dir()?.join("detfill")));
        let cache = cache.context("this account has no cache folder; set DETFILL_CACHE to one")?;
        let own_weights = path_variable("DETFILL_WEIGHTS");
        if let Some(folder) = &own_weights {
            ensure!(folder.is_dir(), "DETFILL_WEIGHTS is {}, which is not a folder", folder.display());
        }
        let (mirror, offline, hub) = (variable("DETFILL_MIRROR"), switch("DETFILL_OFFLINE"), Hub::from_env(&cache));
        Ok(Self { mirror, own_weights, offline, hub, ..Self::offline(cache) })
    }

    /// Settings that use nothing but the folder `cache`.
    pub fn offline(cache: impl Into<PathBuf>) -> Self {
        let cache = cache.into();
        let hub = Hub::at(cache.join("hub"));
        Self { cache, mirror: None, own_weights: None, offline: true, hub, pause: Duration::from_secs(1) }
    }
}

/// Finds files in the cache and downloads those that are missing.
pub struct Fetcher {
    settings: Settings,
    agent: ureq::Agent,
    report: Box<dyn Fn(Event) + Send + Sync>,
}

impl Fetcher {
    /// A fetcher that passes its progress and notes to `report`.
    pub fn new(settings: Settings, report: impl Fn(Event) + Send + Sync + 'static) -> Self {
        Self { settings, agent: http::agent(), report: Box::new(report) }
    }

    /// A silent fetcher that uses nothing but the folder `cache`.
    pub fn offline(cache: impl Into<PathBuf>) -> Self {
        Self::new(Settings::offline(cache), |_| {})
    }

    /// The cache folder.
    pub fn cache(&self) -> &Path {
        &self.settings.cache
    }

    /// Where the download of this name lies, or would lie.
    pub fn download_path(&self, name: &str) -> PathBuf {
        self.cache().join("downloads").join(name)
    }

    /// A released file, checked against its published hash.
    pub fn released(&self, release: &Release) -> Result<PathBuf> {
        self.file(&release.url(), Some(&release.sha256))
    }

    /// The file at `url`, from the cache, the mirror or its own host. It is cached under the last part of `url`.
    pub fn file(&self, url: &str, sha256: Option<&str>) -> Result<PathBuf> {
        let name = url.rsplit_once('/').map_or(url, |(_, name)| name);
        let mirrored = self.settings.mirror.as_ref().map(|mirror| format!("{}/{name}", mirror.trim_end_matches('/')));
        let path = self.download_path(name);
        self.provide(&http::Source { url: mirrored.as_deref().unwrap_or(url), authorization: None }, &path, sha256)?;
        Ok(path)
    }

    /// The user's own file in place of the published weights of this name, if there is one. The user is told.
    pub fn own_weights(&self, name: &str) -> Option<PathBuf> {
        let path = Some(self.settings.own_weights.as_ref()?.join(name)).filter(|path| path.exists())?;
        self.note(&format!("using {} unchecked, in place of the published weights", path.display()));
        Some(path)
    }

    fn note(&self, text: &str) {
        (self.report)(Event::Note(text));
    }

    /// Sees to it that `path` holds the file that `source` serves.
    fn provide(&self, source: &http::Source, path: &Path, sha256: Option<&str>) -> Result<()> {
        if !path.exists() {
            let advice = || format!("cannot download {} (by hand, save it as {})", source.url, path.display());
            self.download(source, path, sha256).with_context(advice)?;
        }
        sha256.map_or(Ok(()), |sha256| self.verify(path, sha256))
    }

    /// Checks a file's hash, unless it has not changed since the last check. This covers files put there by hand.
    fn verify(&self, path: &Path, sha256: &str) -> Result<()> {
        let recorded = fs::read_to_string(self.cache().join("verified").join(sha256)).ok();
        if recorded != Some(stamp(path)?) {
            let found = files::sha256_file(path)?;
            let path_text = path.display();
            ensure!(
                found == sha256,
                "{path_text} has SHA-256 {found}, not the published {sha256}; delete it and retry"
            );
            self.record_verified(path, sha256)?;
        }
        Ok(())
    }

    fn record_verified(&self, path: &Path, sha256: &str) -> Result<()> {
        // A cache that cannot be written is still usable: its files are then hashed on every use.
        let _ = files::write(&self.cache().join("verified").join(sha256), stamp(path)?);
        Ok(())
    }
}

/// What tells a file from its later versions without reading it.
fn stamp(path: &Path) -> Result<String> {
    let facts = fs::metadata(path).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(format!("{} {} {:?}\n", path.display(), facts.len(), facts.modified().ok()))
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn path_variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

fn switch(name: &str) -> bool {
    variable(name).is_some_and(|value| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str()))
}

/// Whether `path` stays inside any folder that it is joined to.
fn stays_inside(path: &Path) -> bool {
    use std::path::Component::{CurDir, Normal};
    path.file_name().is_some() && path.components().all(|part| matches!(part, Normal(_) | CurDir))
}
