//! The normal numbers of `numpy.random.default_rng(42)`, with which scikit-image's quickshift breaks ties.
//!
//! They come from Marsaglia and Tsang's ziggurat (2000) of 256 layers, fed by O'Neill's PCG64.

/// Where the ziggurat's tail begins, and the area of each of its layers.
const TAIL: f64 = 3.654152885361009;
const AREA: f64 = 0.004928673233974655;

fn bell(x: f64) -> f64 {
    libm::exp(-0.5 * x * x)
}

/// An endless stream of standard normal numbers.
pub struct Normals {
    state: u128,
    /// The half-width of each layer: the base with its tail first, then the others from the top down.
    widths: [f64; 256],
}

impl Normals {
    pub fn new() -> Self {
        let mut widths = [TAIL; 256];
        widths[0] = AREA / bell(TAIL);
        for layer in (1..255).rev() {
            let below = widths[layer + 1];
            widths[layer] = (-2.0 * libm::log(AREA / below + bell(below))).sqrt();
        }
        Self { state: 0xcea44f6798798f2aacbc7c9d68860ac8, widths }
    }

    fn word(&mut self) -> u64 {
        self.state = self
            .state
            .wrapping_mul(0x2360ed051fc65da44385df649fccf645)
            .wrapping_add(0xfa505436c9a8416e66caf2e28d25abff);
        ((self.state >> 64) as u64 ^ self.state as u64).rotate_right((self.state >> 122) as u32)
    }

    fn uniform(&mut self) -> f64 {
        (self.word() >> 11) as f64 / (1u64 << 53) as f64
    }

    pub fn draw(&mut self) -> f64 {
        loop {
            let word = self.word();
            let signed = |value: f64, bit: u32| if word >> bit & 1 == 1 { -value } else { value };
            let layer = (word & 255) as usize;
            let x = (word >> 9 & ((1 << 52) - 1)) as f64 / (1u64 << 52) as f64 * self.widths[layer];
            let above = match layer {
                0 => TAIL,
                1 => 0.0,
                _ => self.widths[layer - 1],
            };
            if x < above {
                return signed(x, 8);
            }
            if layer == 0 {
                loop {
                    let [along, up] = [TAIL, 1.0].map(|rate| -libm::log1p(-self.uniform()) / rate);
                    if up + up > along * along {
                        return signed(TAIL + along, 17);
                    }
                }
            }
            let floor = bell(self.widths[layer]);
            if (bell(above) - floor) * self.uniform() + floor < bell(x) {
                return signed(x, 8);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stream_is_numpys() {
        // z = numpy.random.default_rng(42).normal(size=100_000); z[0], z[-1], z.sum()
        let mut normals = Normals::new();
        let z: Vec<f64> = (0..100_000).map(|_| normals.draw()).collect();
        for (ours, numpys) in [z[0], z[99_999], z.iter().sum()].into_iter().zip([
            0.30471707975443135,
            0.6545907384733584,
            -423.29302789228404,
        ]) {
            assert!((ours - numpys).abs() < 1e-9, "{ours} should be {numpys}");
        }
    }
}
