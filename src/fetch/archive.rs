//! Reading archives. Callers choose where each file goes, so no name in an archive decides a path by itself.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use flate2::read::MultiGzDecoder;
use tar::EntryType;

use super::stays_inside;
use crate::files::{self, Durability};

const LARGEST_PICTURE: u64 = 64 << 20;
const LARGEST_WEIGHTS: u64 = 4 << 30;

/// Calls `visit` with the name and bytes of each file of a `.tar.gz`. Links and names that climb out are errors.
pub(super) fn each_tar_file(path: &Path, mut visit: impl FnMut(&Path, &[u8]) -> Result<()>) -> Result<()> {
    let unreadable = || format!("cannot unpack {}", path.display());
    let mut archive = tar::Archive::new(MultiGzDecoder::new(File::open(path).with_context(unreadable)?));
    let mut bytes = Vec::new();
    for entry in archive.entries().with_context(unreadable)? {
        let read = || -> Result<_> {
            let mut entry = entry?;
            let (name, kind) = (entry.path()?.into_owned(), entry.header().entry_type());
            if matches!(kind, EntryType::Directory | EntryType::XGlobalHeader) {
                return Ok(None);
            }
            ensure!(kind.is_file() && stays_inside(&name), "{name:?} is a link or lies outside the archive's folder");
            ensure!(entry.size() <= LARGEST_PICTURE, "{name:?} is above the limit of {} MiB", LARGEST_PICTURE >> 20);
            bytes.clear();
            entry.read_to_end(&mut bytes)?;
            Ok(Some(name))
        };
        if let Some(name) = read().with_context(unreadable)? {
            visit(&name, &bytes)?;
        }
    }
    Ok(())
}

/// Copies the member of a zip file whose path ends with `member` to the file `to`, checking its CRC.
pub fn unzip_member(path: &Path, member: &str, to: &Path) -> Result<()> {
    let attempt = || -> Result<()> {
        let mut archive = zip::ZipArchive::new(BufReader::new(File::open(path)?))?;
        let members = 0..archive.len();
        let is_wanted = |&index: &usize| {
            archive
                .by_index_raw(index)
                .is_ok_and(|file| file.enclosed_name().is_some_and(|name| name.ends_with(member)))
        };
        let index = members.into_iter().find(is_wanted).context("it holds no such file")?;
        let file = archive.by_index(index)?;
        let size = file.size();
        ensure!(size <= LARGEST_WEIGHTS, "that is above the limit of {} GiB", LARGEST_WEIGHTS >> 30);
        // One byte more than promised lets the reader reach the end, where it checks the CRC.
        files::write_with(to, Durability::Synced, |out| Ok(io::copy(&mut file.take(size + 1), out).map(drop)?))
    };
    attempt().with_context(|| format!("cannot take {member} out of {} (if it is damaged, delete it)", path.display()))
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use flate2::Compression;
    use flate2::write::GzEncoder;

    use super::*;

    #[test]
    fn links_and_names_that_leave_the_folder_are_refused() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("a.tar.gz");
        let cases = [("./a/b", b'0', true), ("a/../../b", b'0', false), ("/b", b'0', false), ("a/link", b'2', false)];
        for (name, kind, accepted) in cases {
            let mut header = tar::Header::new_gnu();
            header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
            header.set_entry_type(EntryType::new(kind));
            header.set_size(0);
            header.set_cksum();
            let mut archive = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::fast()));
            archive.append(&header, io::empty()).unwrap();
            files::write(&path, archive.into_inner().unwrap().finish().unwrap()).unwrap();
            let mut seen = false;
            let outcome = each_tar_file(&path, |_, _| {
                seen = true;
                Ok(())
            });
            assert_eq!((outcome.is_ok(), seen), (accepted, accepted), "{name}");
        }
    }

    #[test]
    fn a_zip_member_comes_out_whole_or_not_at_all() {
        let folder = tempfile::tempdir().unwrap();
        let (path, to) = (folder.path().join("a.zip"), folder.path().join("out"));
        let mut archive = zip::ZipWriter::new(io::Cursor::new(Vec::new()));
        for name in ["open_clip.pth", "models/clip.pth"] {
            let stored = zip::write::SimpleFileOptions::default().compression_method(zip::CompressionMethod::Stored);
            archive.start_file(name, stored).unwrap();
            archive.write_all(name.to_uppercase().as_bytes()).unwrap();
        }
        let mut bytes = archive.finish().unwrap().into_inner();
        let first = bytes.windows(4).position(|text| text == b"OPEN").unwrap();
        bytes[first] ^= 1;
        files::write(&path, bytes).unwrap();
        assert!(unzip_member(&path, "open_clip.pth", &to).is_err() && !to.exists());
        unzip_member(&path, "clip.pth", &to).unwrap();
        assert_eq!(std::fs::read(&to).unwrap(), b"MODELS/CLIP.PTH");
    }
}
