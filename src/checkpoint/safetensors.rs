//! Safetensors files, read and written a tensor at a time.
//!
//! The format has no checksum, so files written here carry one in their metadata: the wrapping sum of the CRC-32C of
//! each tensor (name, then bytes) and of each other metadata entry (key, then value). Being a sum, it survives a tool
//! that only reorders the file.

use std::collections::BTreeMap;
use std::io::{Read, Seek, Write};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, Tensor};
use crc32c::{Crc32cReader, crc32c, crc32c_append};
use safetensors::tensor::{Metadata as Header, TensorInfo};
use serde_json::json;

use super::stored::{countable, read_values};
use super::{Contents, Metadata, NumberFormat, Tensors, choose_prefix};
use crate::files::{self, Durability};

const CHECKSUM: &str = "detfill.crc32c";
const MAX_HEADER_BYTES: u64 = 16 << 20;
/// Values written at a time, so that saving needs no second copy of a large tensor.
const CHUNK: usize = 1 << 20;

/// Reads a file of `length` bytes. Its checksum, if it has one, is compared when every tensor is wanted.
pub fn read(mut reader: impl Read + Seek, length: u64, prefixes: &[&str]) -> Result<Contents> {
    let mut count = [0; 8];
    reader.read_exact(&mut count)?;
    let count = u64::from_le_bytes(count);
    ensure!(count <= MAX_HEADER_BYTES.min(length - 8), "it is cut short or damaged");
    let mut header = vec![0; count as usize];
    reader.read_exact(&mut header)?;
    let header: Header = serde_json::from_slice(&header).context("its header is damaged")?;
    let expected = (header.data_len() as u64).saturating_add(8 + count);
    ensure!(length == expected, "it has {length} bytes where its header says {expected}");

    let mut metadata: Metadata = header.metadata().clone().into_iter().flatten().collect();
    let recorded = metadata.remove(CHECKSUM);
    let mut entries: Vec<_> = header.tensors().into_iter().collect();
    entries.sort_by_key(|(_, info)| info.data_offsets);
    let prefix = choose_prefix(entries.iter().map(|(name, _)| name), prefixes)?;
    let (mut tensors, mut checksum) = (Tensors::new(), checksum_of(&metadata));
    for (name, TensorInfo { dtype, shape, data_offsets: (start, end) }) in &entries {
        let Some(short) = name.strip_prefix(prefix) else {
            reader.seek_relative((end - start) as i64)?;
            continue;
        };
        ensure!(countable(shape), "its tensor {name:?} is malformed");
        let mut summed = Crc32cReader::new_with_seed(&mut reader, crc32c(name.as_bytes()));
        let values = read_values(&mut summed, *dtype, shape.iter().product())?;
        checksum = checksum.wrapping_add(summed.crc32c());
        tensors.insert(short.to_owned(), Tensor::from_vec(values, shape.as_slice(), &Device::Cpu)?);
    }
    let intact = recorded.is_none_or(|recorded| tensors.len() < entries.len() || recorded == format!("{checksum:08x}"));
    ensure!(intact, "it is damaged: its contents do not match the `{CHECKSUM}` in its metadata");
    Ok(Contents { tensors, metadata })
}

/// Writes f32 tensors of any device, whole or not at all, and flushed to the disk. Equal contents give equal bytes.
pub fn write(path: &Path, tensors: &Tensors, metadata: &Metadata, format: NumberFormat) -> Result<()> {
    files::write_with(path, Durability::Synced, |file| {
        // The header has a fixed length, so it is written again once the checksum is known.
        file.write_all(&header(tensors, metadata, format, 0))?;
        let mut checksum = checksum_of(metadata);
        for (name, tensor) in tensors {
            let (values, mut crc) = (tensor.flatten_all()?, crc32c(name.as_bytes()));
            let mut put = |bytes: &[u8]| {
                crc = crc32c_append(crc, bytes);
                file.write_all(bytes)
            };
            for start in (0..values.elem_count()).step_by(CHUNK) {
                let chunk = values.narrow(0, start, CHUNK.min(values.elem_count() - start))?;
                // Reading a view from a GPU would fetch its whole storage.
                let chunk = if chunk.device().is_cpu() { chunk } else { chunk.force_contiguous()? };
                match format {
                    NumberFormat::F32 => put(bytemuck::cast_slice(&chunk.to_vec1::<f32>()?))?,
                    NumberFormat::F16 => {
                        let halves = chunk.to_dtype(DType::F16)?.to_vec1::<half::f16>()?;
                        ensure!(halves.iter().all(|half| half.is_finite()), "`{name}` has values too large for f16");
                        put(bytemuck::cast_slice(&halves))?;
                    }
                }
            }
            checksum = checksum.wrapping_add(crc);
        }
        file.rewind()?;
        Ok(file.write_all(&header(tensors, metadata, format, checksum))?)
    })
}

/// The JSON header after its length, padded so that the data is aligned.
fn header(tensors: &Tensors, metadata: &Metadata, format: NumberFormat, checksum: u32) -> Vec<u8> {
    let mut metadata = metadata.clone();
    metadata.insert(CHECKSUM.into(), format!("{checksum:08x}"));
    let (dtype, width) = match format {
        NumberFormat::F32 => ("F32", 4),
        NumberFormat::F16 => ("F16", 2),
    };
    let (mut entries, mut start) = (BTreeMap::from([("__metadata__", json!(metadata))]), 0);
    for (name, tensor) in tensors {
        let end = start + width * tensor.elem_count();
        entries.insert(name, json!({"dtype": dtype, "shape": tensor.dims(), "data_offsets": [start, end]}));
        start = end;
    }
    let mut text = json!(entries).to_string().into_bytes();
    text.resize(text.len().next_multiple_of(8), b' ');
    [&(text.len() as u64).to_le_bytes()[..], &text].concat()
}

fn checksum_of(metadata: &Metadata) -> u32 {
    let entries = metadata.iter().map(|(key, value)| crc32c_append(crc32c(key.as_bytes()), value.as_bytes()));
    entries.fold(0, u32::wrapping_add)
}
