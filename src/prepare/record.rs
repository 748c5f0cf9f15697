//! `prepare.json`: the settings that a root was made with, and which file became which picture.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use unicode_normalization::UnicodeNormalization;

use crate::files;

const NAME: &str = "prepare.json";
const FORMAT: u64 = 1;

#[derive(Serialize, Deserialize)]
pub struct Record {
    format: u64,
    settings: Value,
    /// The shares of the split lists, once there are any.
    pub split: Option<super::Shares>,
    /// By the SHA-256 of the file, so that a file that is moved or renamed keeps its id.
    pub pictures: BTreeMap<String, Entry>,
    /// The ids in lower case, since many disks take names that differ in case for one name.
    #[serde(skip)]
    taken: HashSet<String>,
}

#[derive(Serialize, Deserialize)]
pub struct Entry {
    pub id: String,
    file: String,
}

impl Record {
    /// The record of `root`, or a new one if the folder is absent or empty. Other `settings` are refused by name.
    pub fn open(root: &Path, settings: Value) -> Result<Self> {
        let path = root.join(NAME);
        if !path.exists() {
            let mut entries = root.read_dir().into_iter().flatten().flatten();
            ensure!(
                entries.all(|entry| crate::data::picture::is_hidden(&entry.path())),
                "{} holds files that `detfill prepare` did not write; choose a new or empty folder",
                root.display()
            );
            return Ok(Self {
                format: FORMAT,
                settings,
                split: None,
                pictures: BTreeMap::new(),
                taken: HashSet::new(),
            });
        }
        let damaged = || format!("{} is damaged; prepare the pictures into a new folder", path.display());
        let json: Value = serde_json::from_str(&files::read_text(&path)?).with_context(damaged)?;
        let format = json["format"].as_u64().with_context(damaged)?;
        ensure!(format <= FORMAT, "{} has format {format}, from a newer detfill; update this one", path.display());
        let mut record: Self = serde_json::from_value(json).with_context(damaged)?;
        for (name, now) in settings.as_object().into_iter().flatten() {
            let then = &record.settings[name];
            if then != now {
                bail!(
                    "{} was prepared with {name} {then}, not {now}; keep that, or choose a new folder",
                    root.display()
                );
            }
        }
        record.taken = record.pictures.values().map(|entry| entry.id.to_lowercase()).collect();
        Ok(record)
    }

    pub fn save(&self, root: &Path) -> Result<()> {
        files::write_json(&root.join(NAME), self)
    }

    /// The id of a file's picture: its stem, with the start of its hash if another picture has that stem.
    pub fn id(&mut self, file: &Path, sha256: &str) -> &str {
        let entry = self.pictures.entry(sha256.into()).or_insert_with(|| {
            // What would not survive in a file name or a split list becomes an underscore.
            let safe = |c: char| if c.is_control() || "\\\",;:".contains(c) { '_' } else { c };
            let mut stem: String = stem(file).chars().map(safe).collect();
            stem.truncate(stem.floor_char_boundary(120));
            let stem = stem.trim_start_matches(|c: char| c.is_whitespace() || c == '.').trim_end();
            let ids = [stem.to_owned(), format!("{stem}-{}", &sha256[..8])];
            let free = ids.into_iter().find(|id| !id.is_empty() && self.taken.insert(id.to_lowercase()));
            Entry { id: free.unwrap_or_else(|| format!("{stem}-{sha256}")), file: file.display().to_string() }
        });
        &entry.id
    }
}

/// A file's name without its extension or the `.image` of upstream's names, with its accents composed.
pub fn stem(file: &Path) -> String {
    let stem = file.file_stem().unwrap_or_default().to_string_lossy();
    stem.strip_suffix(".image").unwrap_or(&stem).nfc().collect()
}
