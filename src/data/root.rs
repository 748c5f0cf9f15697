//! Where a data set's files are, in upstream's two layouts.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;
use image::{GrayImage, RgbImage};
use include_dir::{Dir, include_dir};
use rayon::prelude::*;
use tempfile::TempDir;

use super::list::SUFFIX;
use super::picture::{self, read_grey, read_rgb};
use super::resize::nearest_centre;
use super::{Domain, Hint, HintMaps, Item, Source, Split};

const FLAT_COLOUR: &str = "segmentations/originals";
const SPLIT_COLOUR: &str = "segmentation_regions/felzenszwalb";
const HINTS: &str = "hint_from_regions_64_rev";
const REGIONS: &str = "hint_from_regions_256";
/// Upstream's examples keep their hints in this one bucket, though their root is flat.
const FLAT_BUCKET: &str = "0016";

static EXAMPLES: Dir = include_dir!("$CARGO_MANIFEST_DIR/assets/examples");

/// A folder of colour pictures with their line art, hints and region maps.
#[derive(Clone, Debug)]
pub struct Root {
    folder: PathBuf,
    lists: PathBuf,
    domain: Domain,
    /// The split layout, as against the flat one.
    bucketed: bool,
    /// Holds the built-in examples for as long as they are in use.
    unpacked: Option<Arc<TempDir>>,
}

impl Root {
    /// Opens a root of either layout. Its split lists are in `lists`, or else in the root itself.
    pub fn open(folder: &Path, domain: Domain, lists: Option<&Path>) -> Result<Self> {
        ensure!(folder.is_dir(), "the data root {} is not a folder", folder.display());
        let bucketed = !folder.join(FLAT_COLOUR).is_dir();
        ensure!(
            !bucketed || folder.join(SPLIT_COLOUR).is_dir(),
            "{} is not a data root: it has neither {FLAT_COLOUR} nor {SPLIT_COLOUR}; `detfill prepare` makes a root",
            folder.display()
        );
        let root = Self { bucketed, lists: lists.unwrap_or(folder).into(), ..Self::flat(folder, domain) };
        ensure!(
            root.has_lists() || !(bucketed || lists.is_some()),
            "{} has no train.txt, valid.txt or test.txt; give the folder of the split lists with --lists",
            root.lists.display()
        );
        Ok(root)
    }

    /// A flat root that need not exist yet, for the paths of the files that are to be written into it.
    pub fn flat(folder: &Path, domain: Domain) -> Self {
        Self { folder: folder.into(), lists: folder.into(), domain, bucketed: false, unpacked: None }
    }

    /// The few public-domain pictures that are built into the program, unpacked into a temporary folder.
    pub fn examples() -> Result<Self> {
        let unpack = || TempDir::with_prefix("detfill-").and_then(|to| EXAMPLES.extract(&to).map(|()| to));
        let folder = unpack()
            .with_context(|| format!("cannot unpack the built-in examples in {}", std::env::temp_dir().display()))?;
        let root = Self::flat(folder.path(), Domain::Illust);
        Ok(Self { unpacked: Some(Arc::new(folder)), ..root })
    }

    /// What to call the root in a message or a record.
    pub fn name(&self) -> String {
        if self.unpacked.is_some() { "the built-in examples".into() } else { self.folder.display().to_string() }
    }

    /// The kind of its pictures.
    pub fn domain(&self) -> Domain {
        self.domain
    }

    /// The sources that have a folder of line art here; an error if none has.
    pub fn sources(&self) -> Result<Vec<Source>> {
        let found: Vec<_> = Source::ALL.into_iter().filter(|&source| self.sketches(source).is_dir()).collect();
        ensure!(
            !found.is_empty(),
            "{} has no line art in sketch/pysimp, sketch/XDoG or sketch/sketchkeras",
            self.name()
        );
        Ok(found)
    }

    /// The pictures of a split, in the order of its list.
    ///
    /// A flat root without lists is one set, in the order of the names, for both training and testing. Only the
    /// validation split may be absent or empty.
    pub fn items(&self, split: Split) -> Result<Vec<Item>> {
        let list = self.list_path(split);
        let (origin, items) = if list.exists() {
            let items = Item::parse_list(&crate::files::read_text(&list)?);
            (list.clone(), items.with_context(|| format!("cannot use {}", list.display()))?)
        } else if split == Split::Valid {
            return Ok(Vec::new());
        } else if self.has_lists() {
            bail!("{} is missing, though other split lists are there; write it, one picture a line", list.display());
        } else {
            (self.folder.join(FLAT_COLOUR), self.every_item()?)
        };
        ensure!(split == Split::Valid || !items.is_empty(), "{} has no <id>{SUFFIX} pictures", origin.display());
        Ok(items)
    }

    fn every_item(&self) -> Result<Vec<Item>> {
        let item = |path: &PathBuf| {
            let name = path.file_name().and_then(|name| name.to_str()).context("its name is not UTF-8")?;
            Item::new(name.strip_suffix(SUFFIX).with_context(|| format!("its name does not end in {SUFFIX}"))?)
        };
        let paths = picture::list(&self.folder.join(FLAT_COLOUR))?;
        let ours = paths.iter().filter(|path| path.as_os_str().as_encoded_bytes().ends_with(SUFFIX.as_bytes()));
        ours.map(|path| item(path).with_context(|| format!("rename {}", path.display()))).collect()
    }

    fn has_lists(&self) -> bool {
        Split::value_variants().iter().any(|&split| self.list_path(split).exists())
    }

    /// The file that lists a split.
    pub fn list_path(&self, split: Split) -> PathBuf {
        self.lists.join(format!("{split}.txt"))
    }

    /// A picture in colour.
    pub fn colour_path(&self, item: &Item) -> PathBuf {
        let folder = self.folder.join(if self.bucketed { SPLIT_COLOUR } else { FLAT_COLOUR });
        self.in_bucket(folder, item).join(item.file_name())
    }

    /// A picture's line art.
    pub fn line_art_path(&self, item: &Item, source: Source) -> PathBuf {
        let name = if self.domain == Domain::Real { item.file_name() } else { format!("{}.png", item.id()) };
        self.in_bucket(self.sketches(source), item).join(name)
    }

    /// A picture's region map.
    pub fn region_path(&self, item: &Item) -> PathBuf {
        self.map_path(REGIONS, item, "region")
    }

    /// The mask of a picture's hints.
    pub fn hint_mask_path(&self, item: &Item, hint: Hint) -> PathBuf {
        self.map_path(HINTS, item, &format!("{hint}_mask"))
    }

    /// The colours of a picture's hints.
    pub fn hint_colour_path(&self, item: &Item, hint: Hint) -> PathBuf {
        self.map_path(HINTS, item, &format!("{hint}_col"))
    }

    /// The three files that [`Self::hint_maps`] reads: regions, mask, colours.
    pub fn map_paths(&self, item: &Item, hint: Hint) -> [PathBuf; 3] {
        [self.region_path(item), self.hint_mask_path(item, hint), self.hint_colour_path(item, hint)]
    }

    fn sketches(&self, source: Source) -> PathBuf {
        self.folder.join("sketch").join(source.folder())
    }

    fn in_bucket(&self, folder: PathBuf, item: &Item) -> PathBuf {
        if self.bucketed { folder.join(item.bucket()) } else { folder }
    }

    /// Maps are found with or without a bucket. Where neither file exists, the path is the layout's usual one.
    fn map_path(&self, folder: &str, item: &Item, kind: &str) -> PathBuf {
        let (folder, name) = (self.folder.join(folder), format!("{}.image_{kind}64.png", item.id()));
        let usual = self.in_bucket(folder.clone(), item).join(&name);
        let other = if self.bucketed { folder } else { folder.join(FLAT_BUCKET) }.join(&name);
        if !usual.exists() && other.exists() { other } else { usual }
    }

    /// Checks that every file of these pictures is there and whole, naming the first fault and counting the rest.
    pub fn check(&self, items: &[Item], sources: &[Source], hint: Hint) -> Result<()> {
        let check = |item: &Item| {
            let line_art = sources.iter().map(|&source| self.line_art_path(item, source));
            let mut paths = [self.colour_path(item)].into_iter().chain(line_art).chain(self.map_paths(item, hint));
            paths.try_for_each(|path| picture::verify(&path))
        };
        let faulty: Vec<&Item> = items.par_iter().filter(|item| check(item).is_err()).collect();
        let Some(&first) = faulty.first() else { return Ok(()) };
        let domain = if self.domain == Domain::Real { Domain::Illust } else { Domain::Real };
        let renamed = |&source: &Source| {
            !self.line_art_path(first, source).exists()
                && Self { domain, ..self.clone() }.line_art_path(first, source).exists()
        };
        let advice = match sources.iter().any(renamed) {
            true => format!("the line art is named as in the domain `{domain}`, so choose that"),
            false => "restore them or leave them out".into(),
        };
        check(first).with_context(|| {
            format!(
                "{} of {} pictures in {} have missing or damaged files ({advice})",
                faulty.len(),
                items.len(),
                self.name()
            )
        })
    }

    /// A picture in colour, stretched to `size` x `size`.
    pub fn colour(&self, item: &Item, size: u32) -> Result<RgbImage> {
        Ok(nearest_centre(&read_rgb(&self.colour_path(item))?, size, size))
    }

    /// A picture's line art, stretched to `size` x `size`.
    pub fn line_art(&self, item: &Item, source: Source, size: u32) -> Result<GrayImage> {
        Ok(nearest_centre(&read_grey(&self.line_art_path(item, source))?, size, size))
    }

    /// A picture's hints and regions, stretched to `size` x `size`.
    pub fn hint_maps(&self, item: &Item, hint: Hint, size: u32) -> Result<HintMaps> {
        let [regions, mask, colour] = self.map_paths(item, hint);
        Ok(HintMaps::new(&read_rgb(&regions)?, &read_grey(&mask)?, &read_rgb(&colour)?, size, size))
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::data::{Order, Ratio};
    use crate::files;

    fn tensors(root: &Root, item: &Item, hint: Hint, order: Order, ratio: f64, size: u32) -> String {
        let maps = root.hint_maps(item, hint, size).unwrap();
        let kept = maps.regions.select(order, item.id(), Ratio::new(ratio).unwrap());
        let inputs = maps.inputs(root.line_art(item, Source::Xdog, size).unwrap(), &kept);
        let pair = [inputs.target(&root.colour(item, size).unwrap()).unwrap(), inputs.condition().unwrap()];
        let values = pair.iter().flat_map(|tensor| tensor.flatten_all().unwrap().to_vec1::<f32>().unwrap());
        // Adding 0 makes one zero of the two.
        files::sha256(values.flat_map(|value| (value + 0.0).to_le_bytes()).collect::<Vec<_>>())[..12].to_owned()
    }

    /// The hashes are of `torch.stack(inputs.load(root, "monkey", "xdog", hint, ratio, order, size)) + 0`, by
    /// `scripts/peer/inputs.py`.
    #[test]
    fn tensors_equal_pytorchs_in_every_bit() {
        let (root, item) = (Root::examples().unwrap(), Item::new("monkey").unwrap());
        assert_eq!(tensors(&root, &item, Hint::Scribble, Order::Area, 0.1, 128), "781c17192fd4");
        assert_eq!(tensors(&root, &item, Hint::Dot, Order::Label, 0.5, 76), "ec7cfa560c70");
        assert_eq!(tensors(&root, &item, Hint::Scribble, Order::Area, 0.75, 200), "3214c8a3bca0");
    }

    #[test]
    fn the_split_layout_of_natural_images_gives_the_same_tensors() {
        let (flat, item) = (Root::examples().unwrap(), Item::new("monkey").unwrap());
        let folder = tempfile::tempdir().unwrap();
        let [regions, mask, colour] = flat.map_paths(&item, Hint::Dot);
        for (from, to) in [
            (flat.colour_path(&item), "segmentation_regions/felzenszwalb/n01/monkey.image.png"),
            (flat.line_art_path(&item, Source::Xdog), "sketch/XDoG/n01/monkey.image.png"),
            (regions, "hint_from_regions_256/monkey.image_region64.png"),
            (mask, "hint_from_regions_64_rev/n01/monkey.image_dot_mask64.png"),
            (colour, "hint_from_regions_64_rev/n01/monkey.image_dot_col64.png"),
        ] {
            files::write(&folder.path().join(to), fs::read(from).unwrap()).unwrap();
        }
        assert!(Root::open(folder.path(), Domain::Real, None).unwrap_err().to_string().contains("--lists"));

        let lists = folder.path().join("lists");
        files::write(&lists.join("test.txt"), "n01/monkey.image.png\r\n").unwrap();
        let root = Root::open(folder.path(), Domain::Real, Some(&lists)).unwrap();
        let items = root.items(Split::Test).unwrap();
        root.check(&items, &root.sources().unwrap(), Hint::Dot).unwrap();
        let load = |root, item| tensors(root, item, Hint::Dot, Order::Area, 0.5, 32);
        assert_eq!(load(&root, &items[0]), load(&flat, &item));
        assert!(root.items(Split::Valid).unwrap().is_empty());
        assert!(root.items(Split::Train).unwrap_err().to_string().contains("train.txt is missing"));

        let root = Root::open(folder.path(), Domain::Illust, Some(&lists)).unwrap();
        assert!(root.check(&items, &[Source::Xdog], Hint::Dot).unwrap_err().to_string().contains("domain `real`"));
    }

    #[test]
    fn a_flat_root_skips_hidden_files_and_counts_its_faults() {
        let root = Root::examples().unwrap();
        fs::write(root.folder.join(FLAT_COLOUR).join("._glove.image.png"), "junk").unwrap();
        let items = root.items(Split::Test).unwrap();
        assert_eq!(items.iter().map(Item::id).collect::<Vec<_>>(), ["folder", "glove", "monkey", "park"]);

        let mask = root.hint_mask_path(&items[0], Hint::Scribble);
        let bucket = mask.with_file_name(FLAT_BUCKET);
        fs::create_dir(&bucket).unwrap();
        fs::rename(&mask, bucket.join(mask.file_name().unwrap())).unwrap();
        root.check(&items, &[Source::Xdog], Hint::Scribble).unwrap();

        fs::remove_file(root.line_art_path(&items[1], Source::Xdog)).unwrap();
        fs::write(root.region_path(&items[3]), "").unwrap();
        let error = format!("{:#}", root.check(&items, &[Source::Xdog], Hint::Scribble).unwrap_err());
        assert!(error.starts_with("2 of 4 pictures") && error.contains("glove.png"), "{error}");
    }
}
