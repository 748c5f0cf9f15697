//! A run's folder, and the checkpoints in it.
//!
//! A checkpoint is `state/<updates>.safetensors`. A new one is on the disk before any older one goes, and the one
//! before it always stays.

use std::collections::BTreeMap;
use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use candle_core::Device;

use super::learner::State;
use crate::checkpoint::{self, Contents, Format, NumberFormat};
use crate::config::{Config, Settings};

const FORMAT: Format = Format { kind: "training state", version: 1 };
const TENSORS: [&str; 4] = ["weights", "average", "mean", "mean_square"];

/// Where a run leaves its model.
pub fn model_path(out: &Path) -> PathBuf {
    out.join("model.safetensors")
}

/// Makes the folder this process's own until the result is dropped, and clears it of half-written files.
pub fn lock(out: &Path) -> Result<File> {
    let (states, shown) = (out.join("state"), out.display());
    ensure!(
        !model_path(out).exists() || !saved(out).is_empty(),
        "{shown} has a model.safetensors but no checkpoint to resume from; choose another --out"
    );
    let open = || fs::create_dir_all(&states).and_then(|()| File::create(states.join(".lock")));
    let file = open().with_context(|| format!("cannot write in {shown}"))?;
    // Some cluster file systems have no locks, which is no reason not to train there.
    if let Err(TryLockError::WouldBlock) = file.try_lock() {
        bail!("another `detfill train` is running in {shown}; wait for it, or choose another --out");
    }
    entries(out).chain(entries(&states)).filter(|path| is_half_written(path)).try_for_each(fs::remove_file)?;
    Ok(file)
}

/// Whether a name is one that [`crate::files`] writes under: a dot, six random letters, `.part`.
fn is_half_written(path: &Path) -> bool {
    let random = path.file_name().and_then(|name| name.to_str()?.strip_prefix('.')?.strip_suffix(".part"));
    random.is_some_and(|letters| letters.len() == 6)
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// The checkpoints by their number of updates.
fn saved(out: &Path) -> BTreeMap<u64, PathBuf> {
    let number = |path: &Path| path.file_name()?.to_str()?.strip_suffix(".safetensors")?.parse().ok();
    entries(&out.join("state")).filter_map(|path| Some((number(&path)?, path))).collect()
}

/// Writes a checkpoint, then removes those before `previous`, the last one known to be sound.
pub fn save(out: &Path, state: &State, recipe: &Settings, previous: u64) -> Result<()> {
    let State { weights, average, mean, mean_square, counters } = state;
    let tensors = TENSORS.into_iter().zip([weights, average, mean, mean_square]);
    let tensors = tensors.map(|(name, tensor)| (name.to_owned(), tensor.clone())).collect();
    let mut metadata = FORMAT.stamp();
    metadata.insert("counters".into(), serde_json::to_string(counters)?);
    metadata.insert("recipe".into(), serde_json::to_string(recipe)?);
    let path = out.join(format!("state/{:09}.safetensors", counters.updates));
    checkpoint::write(&path, &tensors, &metadata, NumberFormat::F32)?;
    let remove =
        |(_, path): (_, &PathBuf)| fs::remove_file(path).with_context(|| format!("cannot remove {}", path.display()));
    saved(out).range(..previous).try_for_each(remove)
}

/// The settings that the newest sound checkpoint was made under.
pub fn recipe(out: &Path) -> Option<Settings> {
    let newest = saved(out).into_values().rev().find_map(|path| checkpoint::read(&path, &[""]).ok())?;
    serde_json::from_str(newest.metadata.get("recipe")?).ok()
}

/// The newest sound checkpoint, on `device`, if the folder has any. Each damaged one is passed over with a `note`.
pub fn resume(out: &Path, recipe: &Settings, device: &Device, note: &mut dyn FnMut(String)) -> Result<Option<State>> {
    let mut newest_first = saved(out).into_values().rev().peekable();
    while let Some(path) = newest_first.next() {
        match checkpoint::read(&path, &[""]) {
            Ok(contents) => {
                return restore(contents, recipe, device)
                    .map(Some)
                    .with_context(|| format!("cannot resume from {}", path.display()));
            }
            Err(error) if newest_first.peek().is_some() => {
                note(format!("{error:#}; going back to the checkpoint before it"))
            }
            Err(error) => return Err(error.context("no checkpoint is sound; restore one, or choose another --out")),
        }
    }
    Ok(None)
}

fn restore(Contents { mut tensors, metadata }: Contents, recipe: &Settings, device: &Device) -> Result<State> {
    FORMAT.check(&metadata)?;
    let entry = |key: &str| metadata.get(key).with_context(|| format!("it lacks its {key}"));
    // A run that began before a key existed behaved as that key's default does.
    let mut before = Config::default().settings();
    before.extend(serde_json::from_str::<Settings>(entry("recipe")?)?);
    for (key, now) in recipe {
        if let Some(then) = before.get(key).filter(|then| *then != now) {
            bail!(
                "{key} was {then} and is now {now}; change it back, or start anew in another --out (--init carries the weights over)"
            );
        }
    }
    let [weights, average, mean, mean_square] = TENSORS.map(|name| {
        anyhow::Ok(tensors.remove(name).with_context(|| format!("it lacks its {name}"))?.to_device(device)?)
    });
    let counters = serde_json::from_str(entry("counters")?)?;
    Ok(State { weights: weights?, average: average?, mean: mean?, mean_square: mean_square?, counters })
}
