//! The two formats of `torch.save`: a zip archive, and the legacy run of pickles.
//!
//! Both hold a pickle, in which a tensor is a call of `_rebuild_tensor_v2` on a reference to a storage, and beside
//! it the storages' raw numbers.

use std::collections::{BTreeMap, HashMap};
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};

use anyhow::{Context, Result, bail, ensure};
use safetensors::Dtype;
use zip::ZipArchive;

use super::pickle::{Id, Object, Pickle};
use super::stored::{View, read_values};
use super::{Tensors, choose_prefix};

/// How a file of the legacy format begins, after the pickle protocol's two bytes.
pub const LEGACY_MAGIC: &[u8] = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
/// The most dictionary entries that are looked at, and the longest dotted name. These also end cyclic references.
const MAX_ENTRIES: usize = 200_000;
const MAX_NAME: usize = 512;

/// A run of numbers outside the pickle.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Storage<'a> {
    key: &'a str,
    dtype: Dtype,
    count: usize,
}

impl Storage<'_> {
    fn bytes(&self) -> u64 {
        (self.count as u64).saturating_mul(self.dtype.bitsize() as u64 / 8)
    }
}

/// Reads a zip checkpoint of `length` bytes, and checks the CRC of every entry, wanted or not.
pub fn read_zip(reader: impl Read + Seek, length: u64, prefixes: &[&str]) -> Result<Tensors> {
    let mut zip = ZipArchive::new(reader).context("it is cut short or damaged")?;
    // PyTorch does not compress, and weights shrink little if another tool does.
    let entries = (0..zip.len()).filter_map(|number| zip.by_index_data(number).ok());
    let unpacked: u128 = entries.map(|entry| u128::from(entry.size())).sum();
    ensure!(
        unpacked <= 4 * u128::from(length),
        "it is a zip archive that unpacks to far more than its size, not a PyTorch file"
    );
    let index = zip.file_names().flatten().find(|name| name.ends_with("/data.pkl"));
    let index = index.context("it is a zip archive without `data.pkl`, not a PyTorch file")?.into_owned();
    let folder = index.trim_end_matches("data.pkl");

    let mut unchecked = vec![true; zip.len()];
    let pickle = with_entry(&mut zip, &index, &mut unchecked, |entry, _| Pickle::read(BufReader::new(entry)))?;
    let byte_order = format!("{folder}byteorder");
    if zip.index_for_name(&byte_order).is_some() {
        let order = with_entry(&mut zip, &byte_order, &mut unchecked, |entry, _| Ok(io::read_to_string(entry)?))?;
        ensure!(order == "little", "it was saved on a big-endian machine");
    }
    let tensors = read_tensors(&pickle, length, prefixes, |storage| {
        with_entry(&mut zip, &format!("{folder}data/{}", storage.key), &mut unchecked, |entry, size| {
            ensure!(size == storage.bytes(), "it has {size} bytes where the index says {}", storage.bytes());
            read_values(entry, storage.dtype, storage.count)
        })
    })?;
    for number in (0..zip.len()).filter(|&number| unchecked[number]) {
        let entry = zip.by_index(number).context("it is damaged")?;
        let size = entry.size();
        drain(entry, size).context("it is damaged")?;
    }
    Ok(tensors)
}

/// Lets `read` have a zip entry and its size, then checks the entry's CRC.
fn with_entry<T>(
    zip: &mut ZipArchive<impl Read + Seek>,
    name: &str,
    unchecked: &mut [bool],
    read: impl FnOnce(&mut dyn Read, u64) -> Result<T>,
) -> Result<T> {
    let number = zip.index_for_name(name).with_context(|| format!("it lacks the entry {name:?}"))?;
    unchecked[number] = false;
    let attempt = || {
        let mut entry = zip.by_index(number)?;
        let size = entry.size();
        let value = read(&mut entry.by_ref().take(size), size)?;
        drain(entry, size)?;
        anyhow::Ok(value)
    };
    attempt().with_context(|| format!("its entry {name:?} is damaged"))
}

/// Reads an entry to its end, which is where its CRC is compared.
fn drain(entry: impl Read, size: u64) -> Result<()> {
    let rest = io::copy(&mut BufReader::with_capacity(1 << 16, entry.take(size + 1)), &mut io::sink())?;
    ensure!(rest <= size, "an entry is longer than it claims");
    Ok(())
}

/// Reads a legacy checkpoint of `length` bytes: five pickles, then each storage after its element count.
pub fn read_legacy(mut reader: impl BufRead + Seek, length: u64, prefixes: &[&str]) -> Result<Tensors> {
    let mut next = || Pickle::read(&mut reader).context("it is cut short or damaged");
    let (_magic, _version, _platform, pickle, keys) = (next()?, next()?, next()?, next()?, next()?);
    let storages: HashMap<_, _> =
        (0..pickle.objects.len()).filter_map(|id| storage(&pickle, id)).map(|storage| (storage.key, storage)).collect();

    let (mut starts, mut position) = (BTreeMap::new(), reader.stream_position()?);
    for &key in keys.sequence(keys.root).context("its list of storages is damaged")? {
        let storage = keys.text(key).and_then(|key| storages.get(key)).context("it lists an unknown storage")?;
        starts.insert(*storage, position);
        position = position.saturating_add(8).saturating_add(storage.bytes());
        ensure!(position <= length, "it is cut short");
    }
    read_tensors(&pickle, length, prefixes, |storage| {
        reader.seek(SeekFrom::Start(*starts.get(&storage).context("it lacks the data of a tensor")?))?;
        let mut count = [0; 8];
        reader.read_exact(&mut count)?;
        ensure!(u64::from_le_bytes(count) == storage.count as u64, "it is damaged: a storage has the wrong length");
        read_values(&mut reader, storage.dtype, storage.count)
    })
}

/// Builds the wanted tensors, asking `load` for each storage once.
fn read_tensors(
    pickle: &Pickle,
    length: u64,
    prefixes: &[&str],
    mut load: impl FnMut(Storage) -> Result<Vec<f32>>,
) -> Result<Tensors> {
    let all = named_tensors(pickle)?;
    let prefix = choose_prefix(all.keys(), prefixes)?;
    let mut by_storage = BTreeMap::<_, Vec<_>>::new();
    // Views may overlap or repeat an element, so a small file could otherwise ask for any amount of memory and time.
    let mut allowance = length.saturating_mul(2);
    for (name, arguments) in &all {
        let Some(short) = name.strip_prefix(prefix) else { continue };
        let (storage, view) = tensor(pickle, arguments).with_context(|| format!("its tensor {name:?} is malformed"))?;
        let stored = if by_storage.contains_key(&storage) { 0 } else { storage.count };
        let Some(left) = allowance.checked_sub(view.elements().max(stored) as u64) else {
            bail!("its tensor {name:?} claims more values than the file can hold");
        };
        allowance = left;
        by_storage.entry(storage).or_default().push((short.to_owned(), view));
    }
    let mut tensors = Tensors::new();
    for (storage, mut views) in by_storage {
        let (values, last) = (load(storage)?, views.pop());
        for (name, view) in views {
            tensors.insert(name, view.copy(&values)?);
        }
        if let Some((name, view)) = last {
            tensors.insert(name, view.take(values)?);
        }
    }
    Ok(tensors)
}

/// The arguments of every tensor in the nested dictionaries, by the keys that lead to it, joined with dots.
fn named_tensors(pickle: &Pickle) -> Result<BTreeMap<String, &[Id]>> {
    let (mut found, mut pending, mut seen) = (BTreeMap::new(), vec![(String::new(), pickle.root)], 0);
    while let Some((name, id)) = pending.pop() {
        match &pickle.objects[id] {
            Object::Dict(entries) => {
                seen += entries.len();
                ensure!(seen <= MAX_ENTRIES, "it has more than {MAX_ENTRIES} entries");
                for &(key, value) in entries {
                    let number = pickle.count(key).map(|number| number.to_string());
                    let Some(key) = pickle.text(key).or(number.as_deref()) else { continue };
                    ensure!(name.len() + key.len() < MAX_NAME, "it has a name of more than {MAX_NAME} bytes");
                    pending.push((
                        if id == pickle.root && name.is_empty() { key.into() } else { format!("{name}.{key}") },
                        value,
                    ));
                }
            }
            Object::Call(..) => found.extend(tensor_arguments(pickle, id).map(|arguments| (name, arguments))),
            _ => {}
        }
    }
    Ok(found)
}

/// The arguments of a call that makes a tensor, or a parameter that wraps one.
fn tensor_arguments(pickle: &Pickle, id: Id) -> Option<&[Id]> {
    let call = |id: Id| match pickle.objects[id] {
        Object::Call(callable, arguments) => Some((pickle.global(callable)?, pickle.sequence(arguments)?)),
        _ => None,
    };
    let (mut function, mut arguments) = call(id)?;
    if function.starts_with("torch._utils._rebuild_parameter") {
        (function, arguments) = call(*arguments.first()?)?;
    }
    matches!(function, "torch._utils._rebuild_tensor_v2" | "torch._utils._rebuild_tensor").then_some(arguments)
}

/// Decodes (storage, offset, shape, strides, ...).
fn tensor<'a>(pickle: &'a Pickle, arguments: &[Id]) -> Option<(Storage<'a>, View)> {
    let &[reference, offset, shape, strides, ..] = arguments else { return None };
    let counts =
        |id| pickle.sequence(id)?.iter().take(View::MAX_RANK + 1).map(|&id| pickle.count(id)).collect::<Option<_>>();
    let storage = storage(pickle, reference)?;
    Some((storage, View::within(storage.count, pickle.count(offset)?, counts(shape)?, counts(strides)?)?))
}

/// Decodes a reference ("storage", type, key, device, count), which in the legacy format ends with `None`.
fn storage(pickle: &Pickle, id: Id) -> Option<Storage<'_>> {
    let Object::Persistent(reference) = pickle.objects[id] else { return None };
    let &[_, class, key, _, count, ref rest @ ..] = pickle.sequence(reference)? else { return None };
    let dtype = match pickle.global(class)?.strip_prefix("torch.")?.trim_start_matches("cuda.") {
        "FloatStorage" => Dtype::F32,
        "HalfStorage" => Dtype::F16,
        "BFloat16Storage" => Dtype::BF16,
        "DoubleStorage" => Dtype::F64,
        "LongStorage" => Dtype::I64,
        "IntStorage" => Dtype::I32,
        "ShortStorage" => Dtype::I16,
        "CharStorage" => Dtype::I8,
        "ByteStorage" | "BoolStorage" => Dtype::U8,
        _ => return None,
    };
    let key = pickle.text(key).filter(|key| key.len() < MAX_NAME)?;
    let whole = rest.first().is_none_or(|&part| matches!(pickle.objects[part], Object::None));
    whole.then_some(Storage { key, dtype, count: pickle.count(count)? })
}
