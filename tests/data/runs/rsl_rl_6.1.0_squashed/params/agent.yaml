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
  activation: elu
  obs_normalization: true
  distribution_cfg:
    class_name: SquashedGaussianDistribution
    action_range: !!python/tuple
    - - -2.0
      - 0.0
    - - 2.0
      - 1.0
critic:
  class_name: MLPModel
  hidden_dims:
  - 2
policy: {}
