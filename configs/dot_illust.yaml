# The paper's model for dots on illustrations.
# The paper trains on ten GPUs, so an update sees 20 pictures; docs/training.md has the settings for fewer.
training:
  n_epochs: 200
  n_steps: 400000
  accumulate_grad_batches: 2
  save_interval: 10
  sample_interval: 1
  validation_interval: 1000
data:
  dataset_config: {hint_type: dot, domain: illust, image_size: 256}
  train: {batch_size: 1}
  test: {batch_size: 8}
model:
  EMA: {ema_decay: 0.995, update_ema_interval: 8, start_ema_step: 30000}
  BB:
    optimizer: {lr: 1.e-4, beta1: 0.9}
    lr_scheduler: {factor: 0.5, patience: 3000, threshold: 1.e-4, cooldown: 3000, min_lr: 5.e-7}
    params:
      lpips_weight: 0.1
      sample_step: 200
      UNetParams: {model_channels: 64, channel_mult: [1, 4, 8], num_res_blocks: 2}
