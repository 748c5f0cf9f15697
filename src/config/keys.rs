//! Every key of a config, and what becomes of it.

use std::fmt::Debug;
use std::ops::RangeBounds;

use anyhow::{Result, anyhow, bail, ensure};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{Config, Settings};
use crate::data::Order;

/// Keys, and whole sections, that decide nothing upstream or only name its folders and devices.
const WITHOUT_EFFECT: &[&str] = &[
    "args",
    "result",
    "testing.clip_denoised",
    "testing.sample_num",
    "training.use_DDP",
    "training.device",
    "training.local_rank",
    "data.dataset_name",
    "data.dataset_type",
    "data.val.shuffle",
    "model.optim_sche_load_path",
    "model.latent_before_quant_conv",
    "model.normalize_latent",
    "model.only_load_latent_mean_std",
    "model.CondStageParams",
    "model.BB.params.eta",
    "model.BB.params.UNetParams.image_size",
    "model.BB.params.UNetParams.conv_resample",
    "model.BB.params.UNetParams.num_heads",
    "model.BB.params.UNetParams.use_checkpoint",
];

/// Keys whose other values would change the mathematics, with the one value that is implemented.
fn fixed() -> [(&'static str, Value); 23] {
    [
        ("runner", json!("BBDMRunner")),
        ("data.dataset_config.channels", json!(3)),
        ("model.model_type", json!("BBDM")),
        ("model.BB.optimizer.weight_decay", json!(0)),
        ("model.BB.params.mt_type", json!("linear")),
        ("model.BB.params.objective", json!("grad")),
        ("model.BB.params.loss_type", json!("l1")),
        ("model.BB.params.skip_sample", json!(true)),
        ("model.BB.params.sample_type", json!("linear")),
        ("model.BB.params.num_timesteps", json!(1000)),
        ("model.BB.params.max_var", json!(1)),
        ("model.BB.params.UNetParams.in_channels", json!(10)),
        ("model.BB.params.UNetParams.out_channels", json!(5)),
        ("model.BB.params.UNetParams.dims", json!(2)),
        ("model.BB.params.UNetParams.dropout", json!(0)),
        ("model.BB.params.UNetParams.num_head_channels", json!(64)),
        ("model.BB.params.UNetParams.use_scale_shift_norm", json!(true)),
        ("model.BB.params.UNetParams.resblock_updown", json!(true)),
        ("model.BB.params.UNetParams.use_spatial_transformer", json!(false)),
        ("model.BB.params.UNetParams.use_new_attention_order", json!(false)),
        ("model.BB.params.UNetParams.use_fp16", json!(false)),
        ("model.BB.params.UNetParams.context_dim", Value::Null),
        ("model.BB.params.UNetParams.condition_key", json!("SpatialRescaler")),
    ]
}

impl Config {
    /// The keys that are used, each with its field and the numbers that it takes.
    fn fields(&mut self) -> Vec<(&'static str, Box<dyn Field + '_>)> {
        const MANY: f64 = 1e12;
        let Self { network, data, training, adam, schedule, ema, description, .. } = self;
        vec![
            ("training.n_epochs", within(&mut training.epochs, 1.0..=MANY)),
            ("training.n_steps", within(&mut training.steps, 1.0..=MANY)),
            ("training.accumulate_grad_batches", within(&mut training.accumulate, 1.0..=4096.0)),
            ("training.rollout", within(&mut training.rollout, 0.0..=16.0)),
            ("training.save_interval", within(&mut training.save_interval, 0.0..)),
            ("training.save_minutes", within(&mut training.save_minutes, 0.0..)),
            ("training.sample_interval", within(&mut training.preview_interval, 0.0..)),
            ("training.validation_interval", within(&mut training.validation_interval, 0.0..)),
            ("data.dataset_config.dataset_path", any(&mut data.split_root)),
            ("data.dataset_config.scratch_root", any(&mut data.flat_root)),
            ("data.dataset_config.image_size", within(&mut description.size, 1.0..=4096.0)),
            ("data.dataset_config.hint_type", any(&mut description.hint)),
            ("data.dataset_config.domain", any(&mut description.domain)),
            ("data.dataset_config.hint_order", Box::new(&mut data.order)),
            ("data.dataset_config.include_full_hint", any(&mut data.include_full_hint)),
            ("data.dataset_config.shuffle_colours", any(&mut data.shuffle_colours)),
            ("data.dataset_config.time_skew", within(&mut data.time_skew, 1.0..=16.0)),
            ("data.dataset_config.time_mirror", within(&mut data.time_mirror, 0.0..=1.0)),
            ("data.dataset_config.largest_first", within(&mut data.largest_first, 0.0..=1.0)),
            ("data.dataset_config.size_step", within(&mut data.size_step, 1.0..=4096.0)),
            ("data.train.batch_size", within(&mut data.train_batch, 1.0..=4096.0)),
            ("data.train.shuffle", any(&mut data.shuffle)),
            ("data.val.batch_size", within(&mut data.validation_batch, 1.0..=4096.0)),
            ("data.test.batch_size", within(&mut data.test_batch, 1.0..=4096.0)),
            ("data.cache_mb", within(&mut data.cache_mb, 0.0..=1e7)),
            ("model.model_name", any(&mut self.name)),
            ("model.model_load_path", any(&mut self.model_path)),
            ("model.EMA.use_ema", any(&mut ema.enabled)),
            ("model.EMA.ema_decay", within(&mut ema.decay, 0.0..1.0)),
            ("model.EMA.update_ema_interval", within(&mut ema.interval, 1.0..=MANY)),
            ("model.EMA.start_ema_step", any(&mut ema.start)),
            ("model.BB.optimizer.optimizer", any(&mut adam.kind)),
            ("model.BB.optimizer.lr", within(&mut adam.rate, 0.0..)),
            ("model.BB.optimizer.beta1", within(&mut adam.beta1, 0.0..1.0)),
            ("model.BB.optimizer.beta2", within(&mut adam.beta2, 0.0..1.0)),
            ("model.BB.optimizer.eps", within(&mut adam.epsilon, 1e-30..)),
            ("model.BB.optimizer.clip_grad_norm", within(&mut adam.clip_norm, 1e-9..)),
            ("model.BB.lr_scheduler.type", any(&mut schedule.decay)),
            ("model.BB.lr_scheduler.warmup_steps", any(&mut schedule.warm_up)),
            ("model.BB.lr_scheduler.min_lr", within(&mut schedule.floor, 0.0..)),
            ("model.BB.lr_scheduler.factor", within(&mut schedule.factor, 0.0..1.0)),
            ("model.BB.lr_scheduler.patience", within(&mut schedule.patience, 0.0..=MANY)),
            ("model.BB.lr_scheduler.threshold", within(&mut schedule.threshold, 0.0..1.0)),
            ("model.BB.lr_scheduler.cooldown", within(&mut schedule.cooldown, 0.0..=MANY)),
            ("model.BB.params.lpips_weight", within(&mut self.lpips_weight, 0.0..)),
            ("model.BB.params.sample_step", within(&mut self.sample_steps, 3.0..=1000.0)),
            ("model.BB.params.UNetParams.model_channels", within(&mut network.channels, 32.0..=1024.0)),
            ("model.BB.params.UNetParams.channel_mult", within(&mut network.multipliers, 1.0..=64.0)),
            ("model.BB.params.UNetParams.num_res_blocks", within(&mut network.blocks, 1.0..=16.0)),
            ("model.BB.params.UNetParams.attention_resolutions", any(&mut network.attention)),
        ]
    }

    /// The value of every key that is used.
    pub fn settings(&self) -> Settings {
        self.clone().fields().into_iter().map(|(key, field)| (key.to_owned(), field.get())).collect()
    }

    pub(super) fn apply(&mut self, settings: Settings) -> Result<()> {
        let (mut fields, fixed) = (self.fields(), fixed());
        let known: Vec<&str> = fields.iter().map(|field| field.0).chain(fixed.iter().map(|fixed| fixed.0)).collect();
        let known = [&known, WITHOUT_EFFECT].concat();
        for (key, value) in settings {
            if let Some((_, field)) = fields.iter_mut().find(|field| field.0 == key) {
                field.set(&value).map_err(|error| anyhow!("`{key}` is {value}: {error}"))?;
            } else if let Some((_, only)) = fixed.iter().find(|fixed| fixed.0 == key) {
                let same = value == *only || plain_number(&value) == *only;
                ensure!(same, "`{key}` is {value}, but detfill implements only {only}");
            } else if known.iter().any(|known| *known != key && is_within(known, &key)) {
                ensure!(value.is_null(), "`{key}` is {value}, but it should be a section of keys");
            } else if !WITHOUT_EFFECT.iter().any(|section| is_within(&key, section)) {
                let nearest = known.iter().min_by_key(|known| unlikeness(&key, known)).unwrap_or(&"");
                bail!("`{}` is not a key; the nearest is `{nearest}`", key.escape_debug());
            }
        }
        Ok(())
    }
}

fn is_within(key: &str, section: &str) -> bool {
    key.strip_prefix(section).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
}

/// Small for a key that is misspelt or in the wrong section.
fn unlikeness(a: &str, b: &str) -> usize {
    let last = |key: &str| key.rsplit('.').next().unwrap_or_default().to_lowercase();
    8 * strsim::levenshtein(&last(a), &last(b)) + strsim::levenshtein(a, b)
}

/// A place for a key's value.
trait Field {
    fn get(&self) -> Value;
    fn set(&mut self, value: &Value) -> Result<()>;
}

/// A value of any type whose numbers lie in a range.
struct Bounded<'a, T, R>(&'a mut T, R);

fn within<'a, T: Serialize + DeserializeOwned>(
    place: &'a mut T,
    range: impl RangeBounds<f64> + Debug + 'a,
) -> Box<dyn Field + 'a> {
    Box::new(Bounded(place, range))
}

fn any<T: Serialize + DeserializeOwned>(place: &mut T) -> Box<dyn Field + '_> {
    within(place, ..)
}

impl<T: Serialize + DeserializeOwned, R: RangeBounds<f64> + Debug> Field for Bounded<'_, T, R> {
    fn get(&self) -> Value {
        json!(self.0)
    }

    fn set(&mut self, value: &Value) -> Result<()> {
        *self.0 = T::deserialize(value).or_else(|error| T::deserialize(plain_number(value)).map_err(|_| error))?;
        let stored = self.get();
        let numbers = stored.as_array().map_or(std::slice::from_ref(&stored), Vec::as_slice);
        let inside = numbers.iter().filter_map(Value::as_f64).all(|number| self.1.contains(&number));
        ensure!(inside, "it must lie in {}", format!("{:?}", self.1).replace(".0.", ".").trim_end_matches(".0"));
        Ok(())
    }
}

/// People put numbers in quotes, and write whole ones as 4e5 or 200.0.
fn plain_number(value: &Value) -> Value {
    match value.as_f64().or_else(|| value.as_str()?.trim().parse().ok()).filter(|number| number.is_finite()) {
        Some(number) if number.fract() == 0.0 && number.abs() < 1e18 => json!(number as i64),
        Some(number) => json!(number),
        None => value.clone(),
    }
}

impl Field for &mut Order {
    fn get(&self) -> Value {
        json!(self.to_string())
    }

    fn set(&mut self, value: &Value) -> Result<()> {
        **self = value.as_str().unwrap_or_default().parse()?;
        Ok(())
    }
}
