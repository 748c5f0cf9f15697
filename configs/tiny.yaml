# A toy that trains in seconds on a CPU, to try the trainer or a new data root.
training: {n_steps: 600, n_epochs: 1000, accumulate_grad_batches: 1, save_interval: 50, sample_interval: 50}
data:
  dataset_config: {image_size: 32}
model:
  EMA: {ema_decay: 0.9, update_ema_interval: 1, start_ema_step: 20}
  BB:
    optimizer: {lr: 1.e-3}
    params:
      lpips_weight: 0
      UNetParams: {model_channels: 32, channel_mult: [1, 2], num_res_blocks: 1}
