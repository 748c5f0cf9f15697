# Tunes the built-in model to your pictures, much as its own training ended.
training: {n_steps: 2000, n_epochs: 100000, accumulate_grad_batches: 8, rollout: 4, save_interval: 0, save_minutes: 5, sample_interval: 1000}
data:
  dataset_config: {image_size: 256, size_step: 128, include_full_hint: true, time_skew: 3, time_mirror: 0.2, largest_first: 0.8}
model:
  model_load_path: mini
  EMA: {ema_decay: 0.98, update_ema_interval: 2, start_ema_step: 400}
  BB:
    optimizer: {optimizer: Muon, lr: 5.e-4, beta2: 0.99, clip_grad_norm: 1.0}
    lr_scheduler: {type: cosine, warmup_steps: 20}
    params: {lpips_weight: 0}
