//! Training samples, each a function of the seed and its position in the run.
//!
//! The run is one endless row of samples, a shuffled epoch after another. Micro-batch `step` of rank `r` among `R` is
//! the row's batch number `step R + r`. So nothing random is carried or saved, and two ranks see together what one
//! rank sees in two micro-batches.

use std::ops::Range;
use std::sync::OnceLock;
use std::sync::mpsc::{Receiver, sync_channel};
use std::thread::Scope;

use anyhow::{Context, Result};
use candle_core::{DType, Device, Tensor};
use image::{GrayImage, RgbImage};

use crate::config::Data;
use crate::data::picture::read_rgb;
use crate::data::resize::nearest_centre;
use crate::data::{Hint, HintMaps, Item, Order, Ratio, Root, Source, Split};
use crate::model::TIME_STEPS;
use crate::random::Key;

/// A batch's planes: line art, mask, hint colour, true colour.
const PLANES: usize = 8;
/// More threads than this would only wait for the network.
const MAX_WORKERS: usize = 16;

/// A micro-batch. Its pictures are bytes, which reach a GPU five times sooner than floats would.
pub struct Batch {
    /// 8 x N x S x S, on the CPU.
    pub planes: Tensor,
    /// Each sample's time on the bridge.
    pub times: Vec<u32>,
    /// Each sample's noise.
    pub noise: Vec<Key>,
}

impl Batch {
    /// The bridge's ends `x0` and `y`, N x 5 x S x S on `device`, as [`crate::data::Inputs`] defines them.
    pub fn ends(&self, device: &Device) -> Result<(Tensor, Tensor)> {
        let values = self.planes.to_device(device)?.to_dtype(DType::F32)?;
        let (signed, mask) = (values.affine(1.0 / 127.5, -1.0)?, (values.narrow(0, 1, 1)? / 255.0)?);
        let line_art = signed.narrow(0, 0, 1)?;
        let with = |colour: Tensor| Tensor::cat(&[&line_art, &mask, &colour], 0)?.transpose(0, 1)?.contiguous();
        Ok((with(signed.narrow(0, 5, 3)?)?, with(signed.narrow(0, 2, 3)?.broadcast_mul(&mask)?)?))
    }
}

/// The time step for a uniform `u`. A `skew` of 1 makes all equally likely; a larger one favours the condition's end.
fn time(u: f64, skew: f64) -> u32 {
    let from_the_end = (f64::from(TIME_STEPS) * libm::pow(1.0 - u, skew)) as u32;
    (TIME_STEPS - 1).saturating_sub(from_the_end)
}

/// A picture's files at the size that it is trained on, each decoded when first needed.
#[derive(Default)]
struct Decoded {
    colour: OnceLock<RgbImage>,
    maps: OnceLock<HintMaps>,
    line_art: [OnceLock<GrayImage>; Source::ALL.len()],
}

fn once<T>(cell: &OnceLock<T>, read: impl FnOnce() -> Result<T>) -> Result<&T> {
    match cell.get() {
        Some(value) => Ok(value),
        None => read().map(|value| cell.get_or_init(|| value)),
    }
}

/// The pictures of one split.
pub struct Samples {
    pub root: Root,
    pub items: Vec<Item>,
    pub sources: Vec<Source>,
    pub hint: Hint,
    pub size: u32,
    split: Split,
    seed: u64,
    settings: Data,
    /// The first pictures, as many as fit. Every epoch visits each picture once, so no other choice would hit more.
    cache: Vec<Decoded>,
}

impl Samples {
    pub fn new(root: &Root, split: Split, hint: Hint, size: u32, seed: u64, settings: &Data) -> Result<Self> {
        let (root, items, sources) = (root.clone(), root.items(split)?, root.sources()?);
        let settings = settings.clone();
        let mut samples = Self { root, items, sources, hint, size, split, seed, settings, cache: Vec::new() };
        if split == Split::Train {
            let fitting = (samples.settings.cache_mb << 20) / samples.decoded_bytes();
            samples.cache.resize_with(fitting.min(samples.items.len()), Decoded::default);
        }
        Ok(samples)
    }

    /// A pixel takes three bytes of colour, four of hints, four for its region, and one for each source.
    fn decoded_bytes(&self) -> usize {
        (self.size as usize).pow(2) * (11 + self.sources.len())
    }

    /// What the cache grows to.
    pub fn cache_bytes(&self) -> usize {
        self.cache.len() * self.decoded_bytes()
    }

    /// Makes the batches at `positions(0)` to `positions(count - 1)` on threads of their own, a few ahead of their use.
    pub fn ahead<'scope>(
        &'scope self,
        scope: &'scope Scope<'scope, '_>,
        count: u64,
        positions: impl Fn(u64) -> Range<u64> + Copy + Send + 'scope,
    ) -> impl Iterator<Item = Result<Batch>> + 'scope {
        let workers = rayon::current_num_threads().min(MAX_WORKERS);
        let start = |first: usize| {
            let (sender, receiver) = sync_channel(1);
            scope.spawn(move || {
                let mut order = None;
                let mut numbers = (first as u64..count).step_by(workers);
                // Sending fails once the iterator is dropped, which ends the thread.
                numbers.try_for_each(|number| sender.send(self.batch(positions(number), &mut order)).ok())
            });
            receiver
        };
        let receivers: Vec<Receiver<_>> = (0..workers).map(start).collect();
        (0..count).map(move |number| receivers[number as usize % workers].recv().context("a loading thread stopped")?)
    }

    /// `order` keeps the last epoch's shuffle between calls.
    fn batch(&self, positions: Range<u64>, order: &mut Option<(u64, Vec<usize>)>) -> Result<Batch> {
        let pictures = self.items.len() as u64;
        let (mut planes, mut times, mut noise) = (Vec::new(), Vec::new(), Vec::new());
        for position in positions {
            let epoch = position / pictures;
            order.take_if(|(known, _)| *known != epoch);
            let index = order.get_or_insert_with(|| (epoch, self.order(epoch))).1[(position % pictures) as usize];
            let key = Key::new(self.seed, &format!("{} sample {position}", self.split));
            planes.push(self.draw(index, key)?);
            let mut random = key.at(1).stream();
            let t = time(random.uniform(), self.settings.time_skew);
            times.push(if random.uniform() < self.settings.time_mirror { TIME_STEPS - 1 - t } else { t });
            noise.push(key.at(2));
        }
        Ok(Batch { planes: Tensor::stack(&planes, 1)?, times, noise })
    }

    fn order(&self, epoch: u64) -> Vec<usize> {
        let mut order: Vec<_> = (0..self.items.len()).collect();
        if self.settings.shuffle && self.split == Split::Train {
            Key::new(self.seed, &format!("epoch {epoch}")).stream().shuffle(&mut order);
        }
        order
    }

    /// A sample's planes: a random source, the hints of a random number of regions, mirrored half of the time.
    fn draw(&self, index: usize, key: Key) -> Result<Tensor> {
        let (Self { root, .. }, item, mut random) = (self, &self.items[index], key.stream());
        let uncached = Decoded::default();
        let decoded = self.cache.get(index).unwrap_or(&uncached);
        let source = self.sources[random.below(self.sources.len())];
        let truth = once(&decoded.colour, || self.colour(item))?;
        let size = truth.width();
        let line_art = once(&decoded.line_art[source.index()], || root.line_art(item, source, size))?;
        let maps = once(&decoded.maps, || root.hint_maps(item, self.hint, size))?;

        let mut regions: Vec<_> = (0..maps.regions.count()).collect();
        random.shuffle(&mut regions);
        // The draw has a sequence of its own, so that the setting changes nothing else about a sample.
        if key.at(3).stream().uniform() < self.settings.largest_first {
            regions = maps.regions.select(Order::Area, item.id(), Ratio::ALL);
        }
        regions.truncate(random.below(regions.len() + usize::from(self.settings.include_full_hint)));
        let (mask, hints) = maps.keep(&regions);
        let (mirrored, mut channels) = (random.uniform() < 0.5, [0, 1, 2]);
        if self.settings.shuffle_colours && random.uniform() < 0.5 {
            random.shuffle(&mut channels);
        }

        let side = size as usize;
        let mut bytes = vec![0; PLANES * side * side];
        for (number, plane) in bytes.chunks_mut(side * side).enumerate() {
            match number {
                0 => plane.copy_from_slice(line_art),
                1 => plane.copy_from_slice(&mask),
                _ => {
                    let (colour, channel) = (if number < 5 { &hints } else { truth }, channels[(number - 2) % 3]);
                    plane.iter_mut().zip(colour.as_chunks::<3>().0).for_each(|(byte, rgb)| *byte = rgb[channel]);
                }
            }
            if mirrored {
                plane.chunks_mut(side).for_each(<[u8]>::reverse);
            }
        }
        Ok(Tensor::from_vec(bytes, (PLANES, side, side), &Device::Cpu)?)
    }

    /// A picture in colour, at the size that it is trained on.
    fn colour(&self, item: &Item) -> Result<RgbImage> {
        let picture = read_rgb(&self.root.colour_path(item))?;
        let own = |step: u32| (picture.width().max(picture.height()) / step).max(1) * step;
        let size = self.settings.size_step.map_or(self.size, own).min(self.size);
        Ok(nearest_centre(&picture, size, size))
    }
}

#[cfg(test)]
mod tests {
    use image::Pixel;

    use super::*;
    use crate::config::Config;
    use crate::data::Inputs;

    const SIZE: u32 = 16;

    fn samples(change: impl FnOnce(&mut Data)) -> Samples {
        let mut settings = Config::default().data;
        change(&mut settings);
        Samples::new(&Root::examples().unwrap(), Split::Train, Hint::Scribble, SIZE, 7, &settings).unwrap()
    }

    /// Each sample's planes, time and noise, however they were batched.
    fn row(samples: &Samples, batches: u64, each: u64) -> Vec<(Vec<u8>, u32, Key)> {
        let apart = |batch: Result<Batch>| {
            let Batch { planes, times, noise } = batch.unwrap();
            let bytes = move |slot| planes.narrow(1, slot, 1).unwrap().flatten_all().unwrap().to_vec1().unwrap();
            (0..times.len()).map(move |slot| (bytes(slot), times[slot], noise[slot]))
        };
        std::thread::scope(|scope| {
            samples.ahead(scope, batches, |n| n * each..(n + 1) * each).flat_map(apart).collect()
        })
    }

    fn picture<P: Pixel<Subpixel = u8>>(sample: &[u8], first: usize) -> image::ImageBuffer<P, Vec<u8>> {
        let byte =
            |x, y, channel| sample[((first + channel) * SIZE as usize + y as usize) * SIZE as usize + x as usize];
        image::ImageBuffer::from_fn(SIZE, SIZE, |x, y| {
            *P::from_slice(&(0..P::CHANNEL_COUNT.into()).map(|c| byte(x, y, c)).collect::<Vec<_>>())
        })
    }

    #[test]
    fn a_sample_depends_on_neither_batch_size_nor_cache() {
        assert_eq!(row(&samples(|_| ()), 15, 1), row(&samples(|data| data.cache_mb = 0), 3, 5));
    }

    #[test]
    fn each_epoch_shows_every_picture_once_with_hints_and_mirroring_drawn_evenly() {
        let samples = samples(|_| ());
        let truths: Vec<_> = samples.items.iter().map(|item| samples.root.colour(item, SIZE).unwrap()).collect();
        let (row, mut mirrored, mut orders) = (row(&samples, 100, truths.len() as u64), 0, Vec::new());
        for epoch in row.chunks(truths.len()) {
            let mut identify = |sample: &(Vec<u8>, u32, Key)| {
                let truth: RgbImage = picture(&sample.0, 5);
                truths.iter().position(|known| *known == truth).unwrap_or_else(|| {
                    mirrored += 1;
                    truths.iter().position(|known| *known == image::imageops::flip_horizontal(&truth)).unwrap()
                })
            };
            let order: Vec<_> = epoch.iter().map(&mut identify).collect();
            assert!((0..truths.len()).all(|index| order.contains(&index)));
            orders.push(order);
        }
        assert!(orders.iter().any(|order| *order != orders[0]));
        let hinted = |mask: &[u8]| mask.iter().filter(|&&byte| byte > 0).count();
        let all = |item| {
            samples
                .root
                .hint_maps(item, Hint::Scribble, SIZE)
                .map(|maps| maps.keep(&Vec::from_iter(0..maps.regions.count())).0)
        };
        let most: usize = samples.items.iter().map(|item| 100 * hinted(&all(item).unwrap())).sum();
        let kept: usize = row.iter().map(|sample| hinted(&picture::<image::Luma<u8>>(&sample.0, 1))).sum();
        let time: usize = row.iter().map(|sample| sample.1 as usize).sum();
        for (part, whole) in [(mirrored, row.len()), (kept, most), (time, 1000 * row.len())] {
            assert!((0.4..0.6).contains(&(part as f64 / whole as f64)), "{part} of {whole}");
        }
    }

    #[test]
    fn largest_first_keeps_the_hints_that_sampling_would() {
        let as_in_sampling = |share| {
            let samples = samples(|data| (data.largest_first, data.shuffle) = (share, false));
            let is_by_area = |((sample, ..), item): &(&(Vec<u8>, u32, Key), &Item)| {
                let maps = samples.root.hint_maps(item, Hint::Scribble, SIZE).unwrap();
                let (mask, order) = (picture(sample, 1), maps.regions.select(Order::Area, "", Ratio::ALL));
                let either_way = [image::imageops::flip_horizontal(&mask), mask];
                (0..order.len()).any(|count| either_way.contains(&maps.keep(&order[..count]).0))
            };
            row(&samples, 100, 1).iter().zip(samples.items.iter().cycle()).filter(is_by_area).count()
        };
        let counts = [0.0, 0.5, 1.0].map(as_in_sampling);
        assert!(counts[0] < 20 && (40..70).contains(&counts[1]) && counts[2] == 100, "{counts:?}");
    }

    #[test]
    fn a_size_step_keeps_a_pictures_own_size_up_to_the_working_one() {
        let side = |size_step, size| {
            let samples = Samples { size, ..samples(|data| data.size_step = size_step) };
            samples.batch(0..1, &mut None).unwrap().planes.dims()[3]
        };
        let cases = [(None, 256), (Some(64), 256), (Some(48), 256), (Some(160), 256), (Some(64), 80)];
        assert_eq!(cases.map(|(step, size)| side(step, size)), [256, 128, 96, 160, 80]);
    }

    #[test]
    fn skewed_times_gather_at_the_conditions_end() {
        assert_eq!([0.0, 0.2505, 0.9999].map(|u| time(u, 1.0)), [0, 250, 999]);
        assert_eq!([0.0, 0.499, 0.91].map(|u| time(u, 3.0)), [0, 874, 999]);
    }

    #[test]
    fn a_share_of_the_times_is_mirrored_to_the_pictures_end() {
        let [plain, mixed] = [0.0, 0.3].map(|share| row(&samples(|data| data.time_mirror = share), 100, 1));
        let count = |map: fn(u32) -> u32| plain.iter().zip(&mixed).filter(|(a, b)| map(a.1) == b.1).count();
        let mirrored = count(|t| 999 - t);
        assert!((20..40).contains(&mirrored) && mirrored + count(|t| t) == 100, "{mirrored}");
    }

    #[test]
    fn a_batch_becomes_the_tensors_that_sampling_makes() {
        let samples = samples(|data| data.shuffle_colours = true);
        let (x0, y) = samples.batch(0..3, &mut None).unwrap().ends(&Device::Cpu).unwrap();
        for (slot, (sample, ..)) in row(&samples, 3, 1).iter().enumerate() {
            let inputs = Inputs { line_art: picture(sample, 0), mask: picture(sample, 1), colour: picture(sample, 2) };
            for (ours, expected) in [(&y, inputs.condition()), (&x0, inputs.target(&picture(sample, 5)))] {
                let gap = (ours.get(slot).unwrap() - expected.unwrap()).unwrap().abs().unwrap().max_all().unwrap();
                assert!(gap.to_scalar::<f32>().unwrap() < 3e-7);
            }
        }
    }
}
