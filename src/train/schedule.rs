//! The learning rate of each update.

use std::f64::consts::PI;

use serde::{Deserialize, Serialize};

use crate::config::{Decay, Schedule};

/// What PyTorch's `ReduceLROnPlateau` remembers, in `min` mode with a relative threshold.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Plateau {
    rate: f64,
    best_loss: Option<f64>,
    bad_updates: u64,
    cooldown_left: u64,
}

impl Plateau {
    pub fn new(rate: f64) -> Self {
        Self { rate, best_loss: None, bad_updates: 0, cooldown_left: 0 }
    }

    /// The rate for the update that follows `done` others, in a run of `planned` updates.
    pub fn rate(&self, schedule: &Schedule, done: u64, planned: u64) -> f64 {
        let &Schedule { decay, warm_up, floor, .. } = schedule;
        if done < warm_up {
            return self.rate * (done + 1) as f64 / warm_up as f64;
        }
        match decay {
            Decay::Plateau => self.rate,
            Decay::Cosine => {
                let share = (done - warm_up) as f64 / planned.saturating_sub(warm_up).max(1) as f64;
                floor + (self.rate - floor) * (1.0 + libm::cos(PI * share.min(1.0))) / 2.0
            }
        }
    }

    /// Takes note of an update's loss. Only the plateau schedule acts on it.
    pub fn observe(&mut self, schedule: &Schedule, loss: f64) {
        if schedule.decay != Decay::Plateau {
            return;
        }
        self.bad_updates += 1;
        if self.best_loss.is_none_or(|best| loss < best * (1.0 - schedule.threshold)) {
            (self.best_loss, self.bad_updates) = (Some(loss), 0);
        }
        if self.cooldown_left > 0 {
            (self.cooldown_left, self.bad_updates) = (self.cooldown_left - 1, 0);
        }
        if self.bad_updates > schedule.patience {
            let lower = (self.rate * schedule.factor).max(schedule.floor);
            // PyTorch passes over a smaller change, and so never raises a rate that began below the floor.
            if self.rate - lower > 1e-8 {
                self.rate = lower;
            }
            (self.cooldown_left, self.bad_updates) = (schedule.cooldown, 0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Config;

    #[test]
    fn the_cosine_rises_then_falls_to_its_floor_and_stays() {
        let schedule = Schedule { decay: Decay::Cosine, warm_up: 4, floor: 0.2, ..Config::default().schedule };
        let rates = [0, 3, 4, 9, 14, 99].map(|done| Plateau::new(1.0).rate(&schedule, done, 14));
        assert!(rates.iter().zip([0.25, 1.0, 1.0, 0.6, 0.2, 0.2]).all(|(a, b)| (a - b).abs() < 1e-12), "{rates:?}");
    }

    #[test]
    fn a_plateau_halves_the_rate_after_its_patience_and_cooldown() {
        let schedule = Schedule { patience: 1, cooldown: 2, floor: 0.2, threshold: 0.1, ..Config::default().schedule };
        let mut plateau = Plateau::new(1.0);
        let rates = [1.0, 0.95, 0.95, 1.0, 1.0, 1.0, 0.5, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0].map(|loss| {
            plateau.observe(&schedule, loss);
            plateau.rate(&schedule, 0, 0)
        });
        assert_eq!(rates, [1.0, 1.0, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.25, 0.25, 0.25, 0.25, 0.2]);
    }
}
