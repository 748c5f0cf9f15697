//! Training and fine-tuning, on one process or many, resuming to the bit.
//!
//! A [`Plan`] resolves and checks the settings; [`run`] starts or resumes it. Every random draw follows from the seed
//! and a sample's position in the run, so a checkpoint needs only four tensors and a few counters.

mod folder;
mod learner;
mod loader;
mod log;
mod muon;
mod plan;
mod preview;
mod rollout;
mod schedule;
mod tensorboard;
#[cfg(test)]
mod tests;

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use candle_core::Tensor;
use serde::Serialize;

use self::learner::{Learner, State};
use self::loader::Batch;
use self::log::Log;
pub use self::plan::{Options, Plan};
use crate::checkpoint::NumberFormat;
use crate::config::Settings;
use crate::engine::Engine;
use crate::eval::lpips;
use crate::fetch::Fetcher;
use crate::files;
use crate::launch::{self, Collective, Team};

/// A mean loss and its two terms.
#[derive(Clone, Copy, Debug)]
pub struct Loss {
    /// `l1 + lpips_weight lpips`.
    pub total: f64,
    /// The mean absolute error.
    pub l1: f64,
    /// LPIPS-alex, or 0 where its weight is 0.
    pub lpips: f64,
}

/// Where a run is after an update.
#[derive(Clone, Copy, Debug)]
pub struct Progress {
    /// The micro-batches that each rank has done.
    pub step: u64,
    /// The passes over the pictures.
    pub epoch: f64,
    /// The update's loss, over all its micro-batches and ranks.
    pub loss: Loss,
    /// The update's learning rate.
    pub rate: f64,
    /// The speed of all ranks together during the update.
    pub pictures_per_second: f64,
}

/// What a run reports. Only rank 0 does.
#[derive(Clone, Debug)]
pub enum Event {
    /// Something that the user should know.
    Note(String),
    /// An update is done.
    Updated(Progress),
}

/// How the caller hears of a run, and stops it.
pub struct Controls<'a> {
    /// Receives the events.
    pub report: &'a mut dyn FnMut(Event),
    /// Once this is set on any rank, the run saves and returns after the update in hand.
    pub stop: &'a AtomicBool,
    /// See [`Team::join`].
    pub on_loss: fn(usize),
}

/// How a run ended.
#[derive(Clone, Debug, Serialize)]
pub struct Outcome {
    /// The file of its model.
    pub model: PathBuf,
    /// The micro-batches that each rank has done, in all sittings.
    pub step: u64,
    /// Whether it reached its budget, as against being stopped.
    pub finished: bool,
}

/// Trains until the plan's budget is reached or the run is stopped, resuming from the folder's newest checkpoint.
pub fn run(mut plan: Plan, engine: &Engine, fetcher: &Fetcher, controls: Controls) -> Result<Outcome> {
    let Controls { report, stop, on_loss } = controls;
    let (leads, recipe) = (plan.rank.index == 0, plan.recipe());
    let report = &mut |event| {
        if leads {
            report(event);
        }
    };
    let init = plan.init.take();
    let lpips = (plan.config.lpips_weight > 0.0).then(|| {
        let loss = lpips::Loss::new(engine, fetcher, init.as_ref().and_then(|model| model.path.as_deref()));
        loss.context("the loss needs LPIPS-alex, unless you --set model.BB.params.lpips_weight=0")
    });
    let lpips = lpips.transpose()?;

    let _lock = leads.then(|| folder::lock(&plan.out)).transpose()?;
    let team = Team::join(plan.rank, &plan.out, on_loss)?;
    let state =
        match (folder::resume(&plan.out, &recipe, engine.device(), &mut |note| report(Event::Note(note)))?, init) {
            (Some(state), _) => state,
            (None, init) => {
                let weights =
                    init.map_or_else(|| plan.architecture.initial_weights(plan.seed), |model| Ok(model.weights))?;
                State::new(plan.architecture.flatten(&weights, engine.device())?, &plan.config)?
            }
        };
    let start = serde_json::to_vec(&(&recipe, &state.counters, plan.steps()))?;
    ensure!(
        team.broadcast(&start)? == start,
        "rank {} has other settings, data or checkpoints than rank 0",
        plan.rank.index
    );

    let step = state.counters.updates * plan.config.training.accumulate;
    let log = leads.then(|| {
        files::write(&plan.out.join("resolved-config.yaml"), plan.config.to_yaml()?)?;
        Log::open(&plan.out, step, !plan.validation.items.is_empty())
    });
    let mut trainer = Trainer {
        log: log.transpose()?,
        collective: (plan.rank.count > 1).then(|| launch::collective(&team, engine.device())).transpose()?,
        saved: (state.counters.updates, Instant::now()),
        learner: Learner::new(engine, &plan.architecture, state, &plan.config, lpips)?,
        plan: &plan,
        recipe,
        team: &team,
        report,
    };
    if let Some(collective) = &trainer.collective {
        (trainer.report)(Event::Note(format!(
            "{} ranks sum their gradients over {}",
            plan.rank.count,
            collective.name()
        )));
    }
    if step > 0 {
        (trainer.report)(Event::Note(format!("resuming after step {step}")));
    }
    let step = trainer.train(stop)?;
    trainer.collective.take().map(Collective::close).transpose()?;
    drop(trainer);
    team.leave()?;
    Ok(Outcome { model: folder::model_path(&plan.out), step, finished: step >= plan.steps() })
}

/// One rank's sitting of a run.
struct Trainer<'a> {
    plan: &'a Plan,
    recipe: Settings,
    learner: Learner<'a>,
    team: &'a Team,
    collective: Option<Box<dyn Collective + 'a>>,
    /// Rank 0 has it, and alone writes in the folder.
    log: Option<Log>,
    /// The updates and the time of the last checkpoint.
    saved: (u64, Instant),
    report: &'a mut dyn FnMut(Event),
}

impl Trainer<'_> {
    fn updates(&self) -> u64 {
        self.learner.state.counters.updates
    }

    fn step(&self) -> u64 {
        self.updates() * self.plan.config.training.accumulate
    }

    /// The loop. Returns the step that it ended at.
    fn train(&mut self, stop: &AtomicBool) -> Result<u64> {
        let (plan, first) = (self.plan, self.step());
        let (settings, batch) = (&plan.config.training, plan.config.data.train_batch as u64);
        let positions = |number: u64| {
            let start = ((first + number) * plan.rank.count as u64 + plan.rank.index as u64) * batch;
            start..start + batch
        };
        if first >= plan.steps() {
            // The last sitting may have been killed between its checkpoint and its model.
            return self.write_model().map(|()| first);
        }
        thread::scope(|scope| {
            let mut batches = plan.training.ahead(scope, plan.steps() - first, positions);
            loop {
                let (progress, stopping) = self.update(&mut batches, stop)?;
                let updates = self.updates();
                let crossed = |interval: f64| {
                    // The margin keeps rounding from putting an exact multiple, such as 0.3 / 0.1, one update late.
                    let count = |updates| (plan.epochs(updates) / interval + 1e-9).floor();
                    interval > 0.0 && (count(updates) > count(updates - 1) || updates == plan.planned_updates())
                };
                // Checking comes first, since a checkpoint marks everything up to its step as done.
                if crossed(settings.validation_interval) && !plan.validation.items.is_empty() {
                    self.validate(&progress)?;
                }
                let ending = stopping || progress.step >= plan.steps();
                let overdue =
                    settings.save_minutes > 0.0 && self.saved.1.elapsed().as_secs_f64() > 60.0 * settings.save_minutes;
                if ending || overdue || crossed(settings.save_interval) {
                    self.save()?;
                }
                if let Some(log) = self.log.as_mut().filter(|_| crossed(settings.preview_interval) && !stopping) {
                    log.preview(progress.step, &preview::sheet(plan, self.learner.delivered(), progress.step)?)?;
                    log.flush()?;
                }
                if ending {
                    return Ok(progress.step);
                }
            }
        })
    }

    /// Learns from one update's micro-batches. Also returns whether any rank has been told to stop.
    fn update(
        &mut self,
        batches: &mut impl Iterator<Item = Result<Batch>>,
        stop: &AtomicBool,
    ) -> Result<(Progress, bool)> {
        let (plan, began) = (self.plan, Instant::now());
        let (accumulate, mut terms) = (plan.config.training.accumulate, Vec::new());
        for (left, batch) in (0..accumulate).rev().zip(batches) {
            terms.push(self.learner.accumulate(&batch?, self.collective.as_deref_mut().filter(|_| left == 0))?);
        }
        let (loss, stopping) = self.mean_loss(&terms, accumulate as usize * plan.rank.count, stop)?;
        ensure!(loss.total.is_finite(), self.diverged(&format!("the loss is {}", loss.total)));
        let rate = self.learner.update(loss.total, plan.rank.count, plan.planned_updates())?;
        let pictures_per_second = plan.pictures_per_update() as f64 / began.elapsed().as_secs_f64();
        let progress =
            Progress { step: self.step(), epoch: plan.epochs(self.updates()), loss, rate, pictures_per_second };
        self.log.iter_mut().try_for_each(|log| log.update(&progress))?;
        (self.report)(Event::Updated(progress));
        Ok((progress, stopping))
    }

    /// The sum of all ranks' `terms` over `count`, and whether any rank's `flag` is set. This waits for the device.
    fn mean_loss(&self, terms: &[Tensor], count: usize, flag: &AtomicBool) -> Result<(Loss, bool)> {
        let mut own = if terms.is_empty() { vec![0.0; 2] } else { Tensor::stack(terms, 0)?.sum(0)?.to_vec1()? };
        own.push(flag.load(Ordering::Relaxed).into());
        let sums = self.team.sum(&own)?;
        let [l1, lpips] = [sums[0], sums[1]].map(|sum| f64::from(sum) / count as f64);
        Ok((Loss { total: l1 + self.plan.config.lpips_weight * lpips, l1, lpips }, sums[2] > 0.0))
    }

    /// The loss on the validation pictures, which the ranks share out. Their hints, times and noise never change.
    fn validate(&mut self, progress: &Progress) -> Result<()> {
        let (samples, rank) = (&self.plan.validation, self.plan.rank);
        let (pictures, batch) = (samples.items.len() as u64, self.plan.config.data.validation_batch as u64);
        let own =
            pictures * rank.index as u64 / rank.count as u64..pictures * (rank.index as u64 + 1) / rank.count as u64;
        let positions = |number| own.start + number * batch..own.end.min(own.start + (number + 1) * batch);
        let terms: Result<Vec<_>> = thread::scope(|scope| {
            let weighted = |batch: Batch| Ok((self.learner.evaluate(&batch)? * batch.times.len() as f64)?);
            samples
                .ahead(scope, (own.end - own.start).div_ceil(batch), positions)
                .map(|batch| weighted(batch?))
                .collect()
        });
        let (loss, _) = self.mean_loss(&terms?, samples.items.len(), &AtomicBool::new(false))?;
        (self.report)(Event::Note(format!("step {}: validation loss {:.5}", progress.step, loss.total)));
        self.log.iter_mut().try_for_each(|log| log.validation(progress, loss))
    }

    fn save(&mut self) -> Result<()> {
        let Some(log) = &mut self.log else { return Ok(()) };
        log.flush()?;
        ensure!(self.learner.is_finite()?, self.diverged("the weights are not finite"));
        folder::save(&self.plan.out, &self.learner.state, &self.recipe, self.saved.0)?;
        self.saved = (self.updates(), Instant::now());
        self.write_model()
    }

    fn write_model(&self) -> Result<()> {
        if self.log.is_none() {
            return Ok(());
        }
        let path = folder::model_path(&self.plan.out);
        self.plan.config.description.save(&path, &self.learner.delivered_weights()?, NumberFormat::F32)
    }

    fn diverged(&self, sign: &str) -> String {
        format!(
            "{sign} after step {}, so the run has stopped and {} keeps what was saved before; try a lower `lr` or a \
             `clip_grad_norm` in another --out",
            self.step(),
            self.plan.out.display()
        )
    }
}
