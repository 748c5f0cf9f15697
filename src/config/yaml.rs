//! YAML to dotted keys, and back.

use std::io::Read;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::{Map, Value};

/// Values by their dotted keys, such as `training.n_steps`, in the order of the file.
pub type Settings = Map<String, Value>;

/// The longest config. Upstream's have 3 kB.
const MAX_BYTES: u64 = 1 << 20;

/// Reads a document. Python's tags are passed over, so `!!python/tuple` is a list and a `Namespace` is a mapping.
pub fn read(reader: impl Read) -> Result<Settings> {
    let mut bytes = Vec::new();
    reader.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_BYTES, "it is larger than 1 MB, so it is no config");
    match parse(&bytes)? {
        document @ Value::Object(_) => flatten("", document),
        Value::Null => bail!("it is empty; for the paper's settings use the built-in `scribble_illust`"),
        _ => bail!("it is not a YAML mapping of `key: value` lines"),
    }
}

/// Reads `KEY=VALUE`, whose value is YAML.
pub fn assignment(text: &str) -> Result<Settings> {
    let (key, value) = text.split_once('=').context("it should read KEY=VALUE, as in training.n_epochs=10")?;
    flatten(key.trim(), parse(value.as_bytes())?)
}

/// A nested document.
pub fn write(settings: &Settings) -> Result<String> {
    let mut document = Value::Null;
    for (key, value) in settings {
        *key.split('.').fold(&mut document, |node, part| &mut node[part]) = value.clone();
    }
    Ok(serde_saphyr::to_string(&document)?)
}

fn parse(bytes: &[u8]) -> Result<Value> {
    serde_saphyr::from_reader(bytes)
        .map_err(|error| anyhow!("{}", error.without_snippet().to_string().replace('\n', " ")))
}

fn flatten(key: &str, value: Value) -> Result<Settings> {
    let Value::Object(entries) = value else { return Ok([(key.to_owned(), value)].into_iter().collect()) };
    let mut settings = Settings::new();
    for (name, value) in entries {
        for (key, value) in flatten(&if key.is_empty() { name } else { format!("{key}.{name}") }, value)? {
            ensure!(settings.insert(key.clone(), value).is_none(), "`{key}` is given twice");
        }
    }
    Ok(settings)
}
