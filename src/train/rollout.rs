//! Training on the network's own estimates, which are all that it meets in sampling.
//!
//! A network that has only seen `x_t` built on the true picture trusts whatever colour it finds there, so each step of
//! sampling keeps the errors of the last and adds its own. Built on its own estimate, `x_t` teaches it to correct them.

use anyhow::Result;
use candle_core::Tensor;

use crate::model::{TIME_STEPS, UNet, training_pair};
use crate::random::Key;

const FIRST: u32 = TIME_STEPS - 1;

/// As [`training_pair`], but with a chance of `t / 999` a sample's `x_t` lies on the bridge from the network's estimate
/// of `x0`. The value to predict still leads to `x0` itself. Sampling the whole bridge would take `passes` passes.
pub fn pair(network: &UNet, x0: &Tensor, y: &Tensor, t: &[u32], keys: &[Key], passes: u32) -> Result<(Tensor, Tensor)> {
    let end = |(slot, (&t, &key)): (usize, (&u32, &Key))| {
        // These steps of the key lie past those that the loader uses.
        let key = |number| key.at(TIME_STEPS + number);
        if key(TIME_STEPS).stream().uniform() * f64::from(FIRST) >= f64::from(t) {
            return Ok(x0.narrow(0, slot, 1)?);
        }
        let y = y.narrow(0, slot, 1)?;
        lead_in(t, passes).try_fold(y.clone(), |estimate, time| {
            let (x_t, _) = training_pair(network.engine(), &estimate, &y, &[time], &[key(time)])?;
            anyhow::Ok((&x_t - network.forward(&x_t, &y, &[time])?)?)
        })
    };
    let ends = t.iter().zip(keys).enumerate().map(end).collect::<Result<Vec<_>>>()?;
    let (x_t, _) = training_pair(network.engine(), &Tensor::cat(&ends, 0)?, y, t, keys)?;
    let target = (&x_t - x0)?;
    Ok((x_t, target))
}

/// Evenly spaced times from the first down to `t`, which is left out: its share of `passes`, rounded up.
fn lead_in(t: u32, passes: u32) -> impl Iterator<Item = u32> {
    let count = (passes * (FIRST - t)).div_ceil(FIRST);
    (0..count).map(move |pass| FIRST - (FIRST - t) * pass / count)
}

#[cfg(test)]
mod tests {
    use candle_core::Device;

    use super::*;
    use crate::engine::{Engine, relative_error};
    use crate::model::Architecture;
    use crate::model::tests::{normal, seeded};

    #[test]
    fn a_part_of_the_bridge_takes_its_share_of_the_passes() {
        let times = [999, 998, 499, 0].map(|t| Vec::from_iter(lead_in(t, 3)));
        assert_eq!(times, [vec![], vec![999], vec![999, 749], vec![999, 666, 333]]);
    }

    #[test]
    fn the_state_comes_from_the_network_as_often_as_the_time_says_and_the_target_from_the_truth() {
        let weights = Architecture::new(32, vec![2], 1).unwrap().tensors().into_iter().map(seeded).collect();
        let (engine, count) = (Engine::plain(Device::Cpu), 60);
        let network = UNet::new(&engine, &weights).unwrap();
        let [x0, y] = ["x0", "y"].map(|name| normal(Key::new(0, name), &[count, 5, 4, 4]));
        let keys: Vec<_> = (0..count).map(|slot| Key::new(0, &slot.to_string())).collect();
        let first_keys: Vec<_> = keys.iter().map(|key| key.at(TIME_STEPS + FIRST)).collect();
        let (start, _) = training_pair(&engine, &y, &y, &vec![FIRST; count], &first_keys).unwrap();
        let estimate = (&start - network.forward(&start, &y, &vec![FIRST; count]).unwrap()).unwrap();

        for (time, expected) in [(0, 0..=0), (250, 8..=22), (900, 48..=59)] {
            let t = vec![time; count];
            let (x_t, target) = pair(&network, &x0, &y, &t, &keys, 1).unwrap();
            assert!(relative_error(&(&x_t - target).unwrap(), &x0).unwrap() < 1e-6);
            let built_on = |end: &Tensor| {
                let (state, _) = training_pair(&engine, end, &y, &t, &keys).unwrap();
                let error = |slot| relative_error(&x_t.get(slot).unwrap(), &state.get(slot).unwrap()).unwrap();
                (0..count).filter(|&slot| error(slot) < 1e-4).count()
            };
            let own = built_on(&estimate);
            assert!(expected.contains(&own) && own + built_on(&x0) == count, "{own} at {time}");
        }
    }
}
