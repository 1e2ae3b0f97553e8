num_steps_per_env: 8
save_interval: 100
clip_actions: null
algorithm:
  class_name: Distillation
  gradient_length: 4
obs_groups:
  student: &id001 !!python/tuple
  - policy
  teacher: *id001
student:
  class_name: RNNModel
  hidden_dims: !!python/tuple
  - 6
  - 4
  activation: gelu
  obs_normalization: true
  distribution_cfg:
    class_name: GaussianDistribution
  rnn_type: lstm
  rnn_hidden_dim: 3
teacher:
  class_name: MLPModel
  hidden_dims:
  - 2
policy: {}
