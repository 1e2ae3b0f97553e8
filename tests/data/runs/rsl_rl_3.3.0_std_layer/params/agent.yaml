num_steps_per_env: 8
save_interval: 100
clip_actions: null
algorithm:
  class_name: PPO
  num_mini_batches: 1
  num_learning_epochs: 1
obs_groups:
  policy: &id001 !!python/tuple
  - policy
  critic: *id001
policy:
  state_dependent_std: true
  noise_std_type: log
  class_name: ActorCritic
  activation: elu
  actor_hidden_dims:
  - 6
  - 4
  critic_hidden_dims:
  - 2
  actor_obs_normalization: true
