//! Random numbers as a function of a seed and a name. Nothing draws from a global generator.

use std::f32::consts::TAU;

use rayon::prelude::*;
use sha2::{Digest, Sha256};

/// Philox4x32-10 (Salmon et al. 2011): four random words for each counter.
#[inline]
pub fn philox(seed: u64, counter: [u32; 4]) -> [u32; 4] {
    let [mut a, mut b, mut c, mut d] = counter;
    let (mut low, mut high) = (seed as u32, (seed >> 32) as u32);
    for _ in 0..10 {
        let (p, q) = (u64::from(a) * 0xD251_1F53, u64::from(c) * 0xCD9E_8D57);
        (a, b, c, d) = ((q >> 32) as u32 ^ b ^ low, q as u32, (p >> 32) as u32 ^ d ^ high, p as u32);
        (low, high) = (low.wrapping_add(0x9E37_79B9), high.wrapping_add(0xBB67_AE85));
    }
    [a, b, c, d]
}

/// One sequence of random numbers. Its block `j` is `philox(seed, [j, step, tag[0], tag[1]])`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Key {
    /// The user's seed.
    pub seed: u64,
    /// A time step, epoch or other counter.
    pub step: u32,
    /// The first two little-endian words of the SHA-256 of a name.
    pub tag: [u32; 2],
}

impl Key {
    /// The sequence for `name`, such as a picture's id, at step 0.
    pub fn new(seed: u64, name: &str) -> Self {
        let hash = Sha256::digest(name);
        let word = |at: usize| u32::from_le_bytes([hash[at], hash[at + 1], hash[at + 2], hash[at + 3]]);
        Self { seed, step: 0, tag: [word(0), word(4)] }
    }

    /// The sequence of the same name at another step.
    pub fn at(self, step: u32) -> Self {
        Self { step, ..self }
    }

    /// Draws the sequence's numbers one at a time.
    pub fn stream(self) -> Stream {
        Stream { key: self, drawn: 0 }
    }

    /// Fills `values` with standard normal numbers, by the Box-Muller rule on each block's two pairs.
    pub fn fill_normal(self, values: &mut [f32]) {
        values.par_chunks_mut(4).with_min_len(512).enumerate().for_each(|(index, four)| {
            let u = self.block(index as u32).map(open_unit);
            for (pair, u) in four.chunks_mut(2).zip(u.chunks(2)) {
                // libm, unlike the platform's library, gives the same bits everywhere.
                let radius = (-2.0 * libm::logf(u[0])).sqrt();
                let (sin, cos) = libm::sincosf(TAU * u[1]);
                pair.copy_from_slice(&[radius * cos, radius * sin][..pair.len()]);
            }
        });
    }

    fn block(self, index: u32) -> [u32; 4] {
        philox(self.seed, [index, self.step, self.tag[0], self.tag[1]])
    }
}

/// A word as a number strictly between 0 and 1 that an f32 holds exactly.
fn open_unit(word: u32) -> f32 {
    ((word >> 9) as f32 + 0.5) / (1 << 23) as f32
}

/// The numbers of a [`Key`], in order.
#[derive(Clone, Debug)]
pub struct Stream {
    key: Key,
    drawn: u32,
}

impl Stream {
    /// Uniform in [0, 1).
    pub fn uniform(&mut self) -> f64 {
        let [low, high, ..] = self.key.block(self.drawn);
        self.drawn += 1;
        ((u64::from(high) << 32 | u64::from(low)) >> 11) as f64 / (1u64 << 53) as f64
    }

    /// Uniform on `0..count`.
    pub fn below(&mut self, count: usize) -> usize {
        (self.uniform() * count as f64) as usize
    }

    /// Puts `items` in a uniformly random order (Fisher-Yates).
    pub fn shuffle<T>(&mut self, items: &mut [T]) {
        for last in (1..items.len()).rev() {
            items.swap(last, self.below(last + 1));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn noise_begins_with_the_documented_values() {
        let mut values = [0.0; 5];
        Key::new(1234, "4731016").at(999).fill_normal(&mut values);
        for (value, expected) in values.iter().zip([0.381_911_7, 1.429_135_9, 0.140_044_8, -2.003_946_8]) {
            assert!((value - expected).abs() < 1e-6, "{values:?}");
        }
    }

    #[test]
    fn shuffling_reaches_every_order_about_equally() {
        let mut counts = std::collections::HashMap::new();
        for step in 0..6000 {
            let mut items = [0, 1, 2];
            Key::new(7, "order").at(step).stream().shuffle(&mut items);
            *counts.entry(items).or_insert(0) += 1;
        }
        assert!(counts.len() == 6 && counts.values().all(|count| (900..1100).contains(count)), "{counts:?}");
    }
}
