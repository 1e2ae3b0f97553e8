num_steps_per_env: 8
save_interval: 100
clip_actions: 0.7
algorithm:
  class_name: PPO
  num_mini_batches: 1
  num_learning_epochs: 1
policy:
  noise_std_type: log
  class_name: ActorCritic
  activation: selu
  actor_hidden_dims:
  - 6
  - 4
  critic_hidden_dims:
  - 2
empirical_normalization: true
