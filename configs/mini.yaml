# The built-in model's network, and a recipe for short runs from scratch. scripts/mini/train.sh varies it by stage.
training: {n_steps: 2000, n_epochs: 100000, accumulate_grad_batches: 8, save_interval: 0, save_minutes: 5, sample_interval: 1000}
data:
  dataset_config: {image_size: 256, size_step: 128, hint_type: scribble, include_full_hint: true, time_skew: 3, largest_first: 0.8}
model:
  EMA: {ema_decay: 0.99, update_ema_interval: 2, start_ema_step: 400}
  BB:
    optimizer: {optimizer: Muon, lr: 5.e-4, beta2: 0.99, clip_grad_norm: 1.0}
    lr_scheduler: {type: cosine, warmup_steps: 20}
    params:
      lpips_weight: 0
      # Five levels reach across a 256 px picture, and 32 channels on the first two keep it quick on a CPU.
      UNetParams: {model_channels: 32, channel_mult: [1, 1, 2, 2, 4], num_res_blocks: 1}
