//! `run_manifest.json`: all that decides a folder's pixels, so that one folder never mixes two runs.
//!
//! Processes take turns at the manifest under one lock, and share a second for as long as they sample. A folder
//! without results may be given other settings, but not while another process is about to write its first picture.

use std::collections::BTreeMap;
use std::fs::{self, File, TryLockError};
use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::results::cell_folders;
use super::{Identity, Plan};
use crate::data::{Item, Order, Source, picture};
use crate::files::{self, Durability};

const NAME: &str = "run_manifest.json";
const FORMAT: u64 = 1;
/// The key of the three maps' hash, beside those of the sources' line art.
const HINTS: &str = "hints";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    format: u64,
    /// The version of the program that began the run.
    detfill: String,
    pub model: String,
    pub data: String,
    /// How the sampling departs from the paper's protocol.
    pub departures: Vec<String>,
    /// These must be equal for a run to go on.
    pub settings: Map<String, Value>,
    /// For each id, the SHA-256 of its inputs.
    inputs: BTreeMap<String, BTreeMap<String, String>>,
}

/// A process's right to add pictures to a folder, until it is dropped.
pub struct Claim {
    _shared: File,
}

impl Manifest {
    /// The manifest of a folder, if it has one of ours. Upstream's sampler leaves a file of the same name.
    pub fn read(folder: &Path) -> Result<Option<Self>> {
        let path = folder.join(NAME);
        let parse = || {
            let bytes = match fs::read(&path) {
                Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
                other => other?,
            };
            let damaged = "it is damaged (restore it, or use another --out)";
            let json: Value = serde_json::from_slice(&bytes).context(damaged)?;
            let (Some(format), Some(_)) = (json["format"].as_u64(), json.get("detfill")) else { return Ok(None) };
            ensure!(format <= FORMAT, "it has format {format}, and this detfill reads up to {FORMAT}; upgrade detfill");
            Ok(Some(serde_json::from_value(json).context(damaged)?))
        };
        parse().with_context(|| format!("cannot read {}", path.display()))
    }

    /// Records a run in `folder`, or checks that it continues the run that is there.
    ///
    /// With nothing left to sample the back end may differ, so that a GPU's pictures can be scored on a CPU.
    pub fn claim(folder: &Path, plan: &Plan, identity: Identity, is_finished: bool) -> Result<Claim> {
        let mut ours = Self::new(plan, identity)?;
        let [turn, shared] = [".manifest.lock", ".sampling.lock"].map(|name| {
            let file = fs::create_dir_all(folder)
                .and_then(|()| File::options().read(true).append(true).create(true).open(folder.join(name)));
            file.with_context(|| format!("cannot write in {}; use another --out", folder.display()))
        });
        let (turn, shared) = (turn?, shared?);
        // Some cluster file systems have no locks. Shards that were started alike are safe without them.
        _ = turn.lock();
        let is_busy = matches!(shared.try_lock(), Err(TryLockError::WouldBlock));
        _ = shared.unlock().and_then(|()| shared.lock_shared());

        let cells = cell_folders(folder)?;
        let has_results = cells.iter().any(|(_, path)| picture::list(path).is_ok_and(|list| !list.is_empty()));
        let old = Self::read(folder)?;
        let refusal = |what| format!("{} holds a run with {what}, or use another --out", folder.display());
        match &old {
            Some(old) if has_results || is_busy => {
                let changed = old.changed_settings(&ours, is_finished);
                ensure!(changed.is_empty(), refusal(format!("other settings: {}; repeat those", changed.join(", "))));
                let mut merged = old.clone();
                for item in plan.share() {
                    let recorded = merged.inputs.entry(item.id().into()).or_default();
                    for (part, hash) in ours.inputs.remove(item.id()).unwrap_or_default() {
                        let is_used = || {
                            let mut cells =
                                cells.iter().filter(|(cell, _)| part == HINTS || part == cell.source.to_string());
                            is_busy || cells.any(|(_, path)| path.join(item.file_name()).exists())
                        };
                        if recorded.get(&part).is_some_and(|old| *old != hash) && is_used() {
                            let (id, data) = (item.id(), &old.data);
                            let part = if part == HINTS { "hints".into() } else { format!("{part} line art") };
                            bail!(refusal(format!(
                                "other inputs: the {part} of `{id}` changed; restore those of {data}"
                            )));
                        }
                        recorded.insert(part, hash);
                    }
                }
                ours = merged;
            }
            None if has_results || folder.join(NAME).exists() => {
                bail!("{} has results without a {NAME} of detfill's; use another --out", folder.display())
            }
            _ => {}
        }
        if old.as_ref() != Some(&ours) {
            files::write_with(&folder.join(NAME), Durability::Synced, |file| {
                Ok(serde_json::to_writer_pretty(file, &ours)?)
            })?;
        }
        Ok(Claim { _shared: shared })
    }

    fn new(plan: &Plan, identity: Identity) -> Result<Self> {
        let mut settings = identity.settings;
        let ours = [("hint", json!(plan.hint)), ("order", json!(plan.order.to_string())), ("size", json!(plan.size))];
        settings.extend(ours.map(|(key, value)| (key.to_owned(), value)));
        let mut departures = identity.departures;
        departures.extend((plan.order != Order::Area).then(|| format!("regions in {} order", plan.order)));
        departures.extend((plan.size != Plan::PAPER_SIZE).then(|| format!("a size of {} pixels", plan.size)));
        let hash = |item: &Item| Ok((item.id().to_owned(), input_hashes(plan, item)?));
        Ok(Self {
            format: FORMAT,
            detfill: env!("CARGO_PKG_VERSION").into(),
            model: identity.name,
            data: plan.root.name(),
            departures,
            settings,
            inputs: plan.share().into_par_iter().map(hash).collect::<Result<_>>()?,
        })
    }

    fn changed_settings(&self, new: &Self, any_backend: bool) -> Vec<String> {
        let keys = self.settings.keys().chain(new.settings.keys().filter(|key| !self.settings.contains_key(*key)));
        let change = |key: &String| {
            let [old, new] = [self, new].map(|manifest| manifest.settings.get(key).unwrap_or(&Value::Null));
            (old != new).then(|| format!("{key} was {old} and is now {new}"))
        };
        keys.filter(|&key| !(any_backend && key == "backend")).filter_map(change).collect()
    }
}

fn input_hashes(plan: &Plan, item: &Item) -> Result<BTreeMap<String, String>> {
    let maps = plan.root.map_paths(item, plan.hint);
    let maps: String = maps.iter().map(|path| files::sha256_file(path)).collect::<Result<_>>()?;
    let line_art =
        |&source: &Source| Ok((source.to_string(), files::sha256_file(&plan.root.line_art_path(item, source))?));
    plan.sources.iter().map(line_art).chain([Ok((HINTS.into(), files::sha256(maps)))]).collect()
}
