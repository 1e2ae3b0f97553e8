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
  rnn_type: lstm
  rnn_num_layers: 2
  rnn_hidden_dim: 3
  class_name: ActorCriticRecurrent
  activation: elu
  actor_hidden_dims:
  - 6
  - 4
  critic_hidden_dims:
  - 2
  actor_obs_normalization: true
