use std::io::Write;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

/// One object, saved three ways by `scripts/record_checkpoints.py`.
const SAVED: [&[u8]; 3] = [
    include_bytes!("../../tests/fixtures/checkpoint/zip.pth"),
    include_bytes!("../../tests/fixtures/checkpoint/protocol5.pth"),
    include_bytes!("../../tests/fixtures/checkpoint/legacy.pth"),
];
/// Its tensors, as PyTorch and Python's safetensors see them.
const EXPECTED: &[u8] = include_bytes!("../../tests/fixtures/checkpoint/expected.safetensors");

fn plain(tensors: &Tensors) -> Vec<(&str, &[usize], Vec<f32>)> {
    tensors
        .iter()
        .map(|(name, tensor)| (name.as_str(), tensor.dims(), tensor.flatten_all().unwrap().to_vec1().unwrap()))
        .collect()
}

fn fault(bytes: &[u8]) -> String {
    format!("{:#}", tensors_from_bytes(bytes, "").unwrap_err())
}

/// A zip checkpoint with this pickle and one storage of four floats.
fn zipped(pickle: &[u8]) -> Vec<u8> {
    let mut zip = zip::ZipWriter::new(Cursor::new(Vec::new()));
    for (name, bytes) in [("a/data.pkl", pickle), ("a/data/0", &[0; 16])] {
        zip.start_file(
            name,
            zip::write::SimpleFileOptions::default().compression_method(zip::CompressionMethod::Stored),
        )
        .unwrap();
        zip.write_all(bytes).unwrap();
    }
    zip.finish().unwrap().into_inner()
}

/// The pickle of `{"w": tensor}`, given the pickles of the storage's count and the tensor's offset, shape and strides.
fn one_tensor(count: &[u8], view: &[u8]) -> Vec<u8> {
    let start = b"\x80\x02}U\x01wctorch._utils\n_rebuild_tensor_v2\n((U\x07storagectorch\nFloatStorage\nU\x010U\x03cpu";
    [start, count, b"tQ", view, b"tRs."].concat()
}

#[test]
fn every_format_gives_the_tensors_that_pytorch_sees() {
    let expected =
        candle_core::safetensors::load_buffer(EXPECTED, &candle_core::Device::Cpu).unwrap().into_iter().collect();
    for bytes in SAVED.into_iter().chain([EXPECTED]) {
        assert_eq!(plain(&tensors_from_bytes(bytes, "").unwrap()), plain(&expected));
        assert_eq!(tensors_from_bytes(bytes, "ema.").unwrap().keys().collect::<Vec<_>>(), ["bias", "weight"]);
        assert!(format!("{:#}", tensors_from_bytes(bytes, "other.").unwrap_err()).contains("no tensors under"));
    }
}

#[test]
fn python_2_dictionaries_are_lists_of_pairs() {
    let tensor = one_tensor(b"K\x04", b"K\x01K\x03\x85K\x01\x85");
    let pair = &tensor[3..tensor.len() - 2];
    let pickle = [b"\x80\x02ccollections\nOrderedDict\n]](", pair, b"ea\x85R."].concat();
    assert_eq!(tensors_from_bytes(&zipped(&pickle), "").unwrap()["w"].dims(), [3]);
}

#[test]
fn a_flipped_bit_is_found_even_in_a_tensor_that_is_not_wanted() {
    let marker = 1234.5f32.to_le_bytes();
    let mut bytes = SAVED[0].to_vec();
    let place = bytes.windows(4).position(|window| window == marker).unwrap();
    bytes[place] ^= 1;
    assert!(format!("{:#}", tensors_from_bytes(&bytes, "ema.").unwrap_err()).contains("checksum"));
}

#[test]
fn a_file_cut_anywhere_is_refused() {
    for bytes in SAVED.into_iter().chain([EXPECTED]) {
        assert!((0..bytes.len()).step_by(7).all(|length| tensors_from_bytes(&bytes[..length], "").is_err()));
    }
    assert!(fault(b"<html>Not Found</html>").contains("begins \"<html>Not Found"));
}

#[test]
fn small_files_cannot_ask_for_much() {
    let huge = b"\x8a\x06\x00\x00\x00\x00\x00\x01";
    let doubling = [&b"\x80\x02}q\x00"[..], &b"0}(U\x01ah\x00U\x01bh\x00uq\x00".repeat(60), b"."].concat();
    let cases: [(Vec<u8>, &str); 10] = [
        (one_tensor(b"K\x04", &[b"K\x00", &huge[..], b"\x85K\x00\x85"].concat()), "more values than the file"),
        (one_tensor(huge, b"K\x00K\x04\x85K\x01\x85"), "more values than the file"),
        (one_tensor(b"K\x05", b"K\x00K\x04\x85K\x01\x85"), "16 bytes where the index says 20"),
        (one_tensor(b"K\x04", b"K\x01K\x04\x85K\x01\x85"), "malformed"),
        (one_tensor(b"K\x04", &[b"K\x00K\x00", &huge[..], huge, b"\x87K\x00K\x00K\x00\x87"].concat()), "malformed"),
        (one_tensor(b"K\x04", b"K\x00"), "malformed"),
        (doubling, "entries"),
        (b"\x80\x02}q\x00U\x01ah\x00s.".into(), "name of more than"),
        ([&b"\x80\x02)"[..], &[0x85].repeat(2_000_000), b"."].concat(), "pickle instructions"),
        (b"\x80\x02\x8e\xff\xff\xff\xff\xff\xff\xff\x7f.".into(), "end of file"),
    ];
    for (pickle, expected) in cases {
        let fault = fault(&zipped(&pickle));
        assert!(fault.contains(expected), "{expected}: {fault}");
    }
}

#[test]
fn a_call_in_a_pickle_is_not_made() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("made").display().to_string();
    let pickle = [b"\x80\x02cos\nmkdir\nU", &[path.len() as u8][..], path.as_bytes(), b"\x85R."].concat();
    assert!(fault(&zipped(&pickle)).contains("no tensors") && !Path::new(&path).exists());
}

#[test]
fn written_files_repeat_to_the_byte_and_show_damage() {
    let folder = tempfile::tempdir().unwrap();
    let (tensors, path) = (tensors_from_bytes(EXPECTED, "").unwrap(), folder.path().join("a.safetensors"));
    let metadata = Metadata::from([("step".into(), "7".into())]);
    let written = |format| write(&path, &tensors, &metadata, format).map(|()| std::fs::read(&path).unwrap()).unwrap();
    let (half, bytes) = (written(NumberFormat::F16), written(NumberFormat::F32));
    assert_eq!(bytes, written(NumberFormat::F32));
    assert_eq!(read(&path, &[""]).unwrap().metadata, metadata);
    let theirs =
        candle_core::safetensors::load_buffer(&bytes, &candle_core::Device::Cpu).unwrap().into_iter().collect();
    assert_eq!(plain(&theirs), plain(&tensors));
    assert_eq!(plain(&tensors_from_bytes(&half, "ema.").unwrap()), plain(&tensors_from_bytes(&bytes, "ema.").unwrap()));
    for place in [bytes.len() - 1, bytes.windows(3).position(|window| window == b"\"7\"").unwrap() + 1] {
        let mut bytes = bytes.clone();
        bytes[place] ^= 1;
        assert!(fault(&bytes).contains("damaged"));
    }
}

#[test]
fn other_kinds_and_newer_versions_are_refused_by_name() {
    let known = Format { kind: "model", version: 1 };
    known.check(&known.stamp()).and(known.check(&Metadata::new())).unwrap();
    let newer = known.check(&Format { version: 2, ..known }.stamp()).unwrap_err();
    assert!(newer.is::<TooNew>() && newer.to_string().contains("model format version 2"));
    assert!(known.check(&Format { kind: "state", ..known }.stamp()).unwrap_err().to_string().contains("a state file"));
}

/// Overwrites, inserts or deletes a byte at each place.
fn mutated(bytes: &[u8], edits: &[(prop::sample::Index, u8, u8)]) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    for &(place, kind, byte) in edits {
        let place = place.index(bytes.len());
        match kind {
            0 => bytes.insert(place, byte),
            1 => _ = bytes.remove(place),
            2 => bytes[place] ^= 1 << (byte % 8),
            _ => bytes[place] = byte,
        }
    }
    bytes
}

proptest! {
    // `PROPTEST_CASES=1000000 cargo test --release mutated` searches longer.
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn mutated_files_never_panic_or_grow(edits in prop::collection::vec((any::<prop::sample::Index>(), 0..6u8, any::<u8>()), 1..4)) {
        let whole_files = SAVED.into_iter().chain([EXPECTED]).map(|bytes| mutated(bytes, &edits));
        // A zip's CRC stops most edits at the door, so its pickle is also edited behind a right CRC.
        let behind_the_crc = SAVED[..2].iter().map(|bytes| {
            let (mut old, mut new) = (zip::ZipArchive::new(Cursor::new(bytes)).unwrap(), zip::ZipWriter::new(Cursor::new(Vec::new())));
            let mut entry = old.by_index(0).unwrap();
            let (mut pickle, stored) = (Vec::new(), zip::write::SimpleFileOptions::default().compression_method(zip::CompressionMethod::Stored));
            entry.read_to_end(&mut pickle).unwrap();
            new.start_file(entry.name().unwrap(), stored).unwrap();
            new.write_all(&mutated(&pickle, &edits)).unwrap();
            drop(entry);
            (1..old.len()).for_each(|number| new.raw_copy_file(old.by_index_raw(number).unwrap()).unwrap());
            new.finish().unwrap().into_inner()
        });
        for bytes in whole_files.chain(behind_the_crc) {
            match tensors_from_bytes(&bytes, "") {
                Ok(tensors) => prop_assert!(tensors.values().map(Tensor::elem_count).sum::<usize>() <= 2 * bytes.len()),
                Err(error) => {
                    let message = format!("{error:#}");
                    prop_assert!(!message.contains('\n'), "{}", message);
                }
            }
        }
    }
}
