# A small model that can be built in. train.sh sets the size, the batch, the steps and the learning rates of each stage.
training: {n_epochs: 100000, accumulate_grad_batches: 1, save_interval: 0, sample_interval: 0, validation_interval: 0}
data:
  dataset_config: {image_size: 128, hint_type: scribble, include_full_hint: true, time_skew: 3}
  cache_mb: 16000
model:
  model_name: mini
  EMA: {ema_decay: 0.99, update_ema_interval: 2, start_ema_step: 400}
  BB:
    optimizer: {beta1: 0.9, beta2: 0.99, clip_grad_norm: 1.0}
    lr_scheduler: {type: cosine}
    params:
      lpips_weight: 0
      # Five levels reach across a 256 px picture, and 32 channels on the first two keep it quick on a CPU.
      UNetParams: {model_channels: 32, channel_mult: [1, 1, 2, 2, 4], num_res_blocks: 1}
