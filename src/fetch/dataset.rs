//! The released data archives, laid out as a flat data root.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use clap::ValueEnum;

use super::{Fetcher, Release, archive};
use crate::data::{Domain, Hint, Item, Root, Source, picture};
use crate::files;

/// The list of all the test split's ids, which comes with its hints and stays in the root.
pub const TEST_IDS: &str = "test_image_ids.txt";

/// Where a file of `release` belongs. Apart from the examples, which are a root already, its own name decides.
fn place(release: &Release, member: &Path, folder: &Path) -> Option<PathBuf> {
    if release.name == "examples" {
        return Some(folder.join(member.strip_prefix(".").unwrap_or(member).strip_prefix("examples_data").ok()?));
    }
    let (root, name) = (Root::flat(folder, Domain::Illust), member.file_name()?.to_str()?);
    if name == TEST_IDS {
        return Some(folder.join(name));
    }
    let item = Item::new(name.split('.').next()?).ok()?;
    match Source::from_str(&release.name, false) {
        Ok(source) => name.ends_with(".png").then(|| root.line_art_path(&item, source)),
        Err(_) => {
            let mut maps = [Hint::Scribble, Hint::Dot].into_iter().flat_map(|hint| root.map_paths(&item, hint));
            maps.find(|path| path.ends_with(name))
        }
    }
}

impl Fetcher {
    /// Downloads a data archive and lays its files out in the flat root `folder`; returns how many there are.
    ///
    /// Nothing is written if the root already has a different file in one of their places.
    pub fn install(&self, release: &Release, folder: &Path) -> Result<usize> {
        let path = self.released(release)?;
        let (mut placed, mut others) = (0, Vec::new());
        for writing in [false, true] {
            archive::each_tar_file(&path, |member, bytes| {
                match place(release, member, folder) {
                    _ if picture::is_hidden(member) => {}
                    Some(to) if to.exists() => {
                        let (name, shown) = (&release.name, to.display());
                        ensure!(fs::read(&to)? == bytes, "{shown} differs from `{name}`'s; fetch into a new folder");
                        placed += usize::from(writing);
                    }
                    Some(to) if writing => {
                        files::write(&to, bytes)?;
                        placed += 1;
                    }
                    None if writing => others.push(member.to_owned()),
                    _ => {}
                }
                Ok(())
            })?;
        }
        if let Some(first) = others.first() {
            self.note(&format!(
                "{} files of {} have no place in a root, such as {first:?}",
                others.len(),
                release.file
            ));
        }
        ensure!(placed > 0, "no file of {} has a name that a data root uses; unpack it by hand", path.display());
        Ok(placed)
    }
}
