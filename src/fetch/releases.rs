//! The files that the paper's authors released, by short name.

use std::sync::LazyLock;

use serde::Deserialize;

const DOWNLOADS: &str = "https://github.com/MADONOKOUKI/DetFill-with-DHT/releases/download";

static RELEASES: LazyLock<Vec<Release>> = LazyLock::new(|| {
    let mut table = csv::Reader::from_reader(&include_bytes!("releases.csv")[..]);
    table.deserialize().collect::<Result<_, _>>().expect("the built-in table is valid")
});

/// A released model or data archive.
#[derive(Clone, Debug, Deserialize)]
pub struct Release {
    /// The short name that commands take.
    pub name: String,
    /// The release that holds the file.
    pub tag: String,
    /// The file's own name.
    pub file: String,
    /// Its rough size, for people.
    pub size: String,
    /// `scribble` or `dot` for a model; empty for data.
    pub hint: String,
    /// `illust` or `real`.
    pub domain: String,
    /// What it is, in a few words.
    pub about: String,
    /// The hash that the authors publish.
    pub sha256: String,
}

impl Release {
    /// Every released model.
    pub fn all() -> impl Iterator<Item = &'static Self> {
        RELEASES.iter().filter(|release| !release.hint.is_empty())
    }

    /// The released model of this short name.
    pub fn named(name: &str) -> Option<&'static Self> {
        Self::all().find(|release| release.name == name)
    }

    /// Every released data archive.
    pub fn archives() -> impl Iterator<Item = &'static Self> {
        RELEASES.iter().filter(|release| release.hint.is_empty())
    }

    /// Where the authors serve it.
    pub fn url(&self) -> String {
        format!("{DOWNLOADS}/{}/{}", self.tag, self.file)
    }
}
