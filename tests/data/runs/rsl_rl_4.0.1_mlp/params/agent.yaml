num_steps_per_env: 8
save_interval: 100
clip_actions: null
algorithm:
  class_name: PPO
  num_mini_batches: 1
  num_learning_epochs: 1
obs_groups:
  actor: &id001 !!python/tuple
  - policy
  critic: *id001
actor:
  class_name: MLPModel
  hidden_dims: !!python/tuple
  - 6
  - 4
  activation: swish
  obs_normalization: true
  stochastic: true
critic:
  class_name: MLPModel
  hidden_dims:
  - 2
policy: {}
