//! Files that appear whole or not at all, and their hashes.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use sha2::{Digest, Sha256};

/// Whether a finished file must also survive a power cut.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Durability {
    /// Safe against a killed process and a full disk. For files that are cheap to make again.
    Renamed,
    /// Also flushed to the disk before it takes its name. For files that cost hours.
    Synced,
}

/// A text file that a user wrote: UTF-8, or UTF-16 where a byte-order mark says so.
pub fn read_text(path: &Path) -> Result<String> {
    let bytes = fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(!malformed, "{} is not UTF-8 text; save it as UTF-8", path.display());
    Ok(text.into_owned())
}

/// Everything directly in a folder, in the order of the names.
pub(crate) fn list(folder: &Path) -> Result<Vec<PathBuf>> {
    let entries = fs::read_dir(folder).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut paths: Vec<PathBuf> = entries.with_context(|| format!("cannot list {}", folder.display()))?;
    paths.sort();
    Ok(paths)
}

/// Writes `bytes` to `path`, whole or not at all, creating its folders.
pub fn write(path: &Path, bytes: impl AsRef<[u8]>) -> Result<()> {
    write_with(path, Durability::Renamed, |file| Ok(file.write_all(bytes.as_ref())?))
}

/// Writes `value` to `path` as indented JSON, whole or not at all.
pub fn write_json(path: &Path, value: &impl serde::Serialize) -> Result<()> {
    write(path, serde_json::to_string_pretty(value)? + "\n")
}

/// Lets `fill` write a hidden file beside `path`, which then takes the name. On failure `path` is untouched.
pub fn write_with(
    path: &Path,
    durability: Durability,
    fill: impl FnOnce(&mut BufWriter<&File>) -> Result<()>,
) -> Result<()> {
    let folder = path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let attempt = || -> Result<()> {
        fs::create_dir_all(folder)?;
        // `File::create_new` gives the usual permissions, where a temporary file's are private.
        let aside =
            tempfile::Builder::new().prefix(".").suffix(".part").make_in(folder, |name| File::create_new(name))?;
        let mut writer = BufWriter::new(aside.as_file());
        fill(&mut writer)?;
        writer.flush()?;
        drop(writer);
        if durability == Durability::Synced {
            aside.as_file().sync_all()?;
        }
        aside.persist(path).map_err(io::Error::from)?;
        if durability == Durability::Synced && cfg!(unix) {
            File::open(folder)?.sync_all()?;
        }
        Ok(())
    };
    attempt().with_context(|| format!("cannot write {}", path.display()))
}

/// The SHA-256 of `bytes`, in hexadecimal.
pub fn sha256(bytes: impl AsRef<[u8]>) -> String {
    hex::encode(Sha256::digest(bytes))
}

/// The SHA-256 of a file of any size, in hexadecimal.
pub fn sha256_file(path: &Path) -> Result<String> {
    struct Hasher(Sha256);

    impl Write for Hasher {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            self.0.update(bytes);
            Ok(bytes.len())
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }

    let mut hasher = Hasher(Sha256::new());
    File::open(path)
        .and_then(|file| io::copy(&mut io::BufReader::with_capacity(1 << 16, file), &mut hasher))
        .with_context(|| format!("cannot read {}", path.display()))?;
    Ok(hex::encode(hasher.0.finalize()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failed_write_leaves_the_old_file_and_nothing_else() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("new/a.txt");
        write(&path, "abc").unwrap();
        let error = write_with(&path, Durability::Synced, |file| {
            file.write_all(b"half")?;
            Err(io::Error::from(io::ErrorKind::StorageFull).into())
        });
        assert!(format!("{:#}", error.unwrap_err()).contains("a.txt: no storage space"));
        assert_eq!(fs::read_dir(path.parent().unwrap()).unwrap().count(), 1);
        assert_eq!(sha256_file(&path).unwrap(), "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad");
    }
}
