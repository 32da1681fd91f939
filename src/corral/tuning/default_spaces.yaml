# What is searched without --space: the algorithm's section, then those that fit the env, each over the last.

ppo:
  learning_rate: {low: 1e-4, high: 5e-3, log: true, falls_to: 0.1}
  gamma: &gamma [0.9, 0.95, 0.98, 0.99, 0.995, 0.999]
  gae_lambda: [0.8, 0.9, 0.95, 0.98, 0.99]
  n_steps: [32, 64, 128, 256, 512]
  batch_size: [64, 128, 256, 512]
  n_epochs: [3, 5, 10, 15]
  clip_range: [0.1, 0.2, 0.3]
  ent_coef: {low: 1e-5, high: 0.05, log: true}
  net_arch: &small_mlp {layers: {low: 1, high: 3}, each: [32, 64, 128]}
  activation: [tanh, relu]
ppo, continuous actions:
  log_std_init: {low: -2, high: 0.5}
ppo, images:
  learning_rate: {low: 5e-5, high: 2e-3, log: true, falls_to: 0.1}
  n_steps: [32, 64, 128]
  batch_size: [128, 256, 512]
  n_epochs: [2, 3, 4]

a2c:
  learning_rate: {low: 1e-4, high: 5e-3, log: true, falls_to: 0.1}
  gamma: *gamma
  gae_lambda: [0.9, 0.95, 0.98, 1.0]
  n_steps: [5, 8, 16, 32]
  ent_coef: {low: 1e-5, high: 0.05, log: true}
  normalize_advantage: [false, true]
  net_arch: *small_mlp
  activation: [tanh, relu]
a2c, continuous actions:
  log_std_init: {low: -2, high: 0.5}

dqn:
  learning_rate: {low: 1e-4, high: 3e-3, log: true}
  gamma: *gamma
  batch_size: [32, 64, 128, 256]
  buffer_size: [10_000, 50_000, 200_000]
  learning_starts: [200, 1000, 2000]
  train_freq: [1, 2, 4, 8]
  gradient_steps: [1, 2, 4, 8]
  target_update_interval: [100, 250, 1000, 4000]
  exploration_fraction: {low: 0.05, high: 0.5}
  exploration_final_eps: {low: 0.005, high: 0.15, log: true}
  n_steps: [1, 3, 5]
  double_q: [false, true]
  dueling: [false, true]
  net_arch: &wide_mlp {layers: {low: 2, high: 3}, each: [64, 128, 256]}
dqn, images:
  learning_rate: {low: 3e-5, high: 1e-3, log: true}
  batch_size: [32, 64]
  buffer_size: [50_000, 100_000]
  learning_starts: [2000, 5000, 20_000]
  target_update_interval: [1000, 4000, 10_000]

sac:
  learning_rate: {low: 1e-4, high: 3e-3, log: true}
  gamma: *gamma
  batch_size: [64, 128, 256, 512]
  learning_starts: [100, 500, 1000]
  train_freq: [1, 2, 4]
  gradient_steps: [1, 2, 4, 8]
  tau: {low: 0.002, high: 0.05, log: true}
  n_steps: [1, 2, 3]
  net_arch: *wide_mlp
sac, images:
  batch_size: [32, 64, 128]

images:
  encoder:
    layers: {low: 2, high: 4}
    each: {conv: [16, 32, 64], kernel: [3, 4, 5], stride: [2, 3], padding: [0, 1]}
    then: [{linear: [128, 256, 512]}]
  net_arch: [[], [128]]
  activation: relu
