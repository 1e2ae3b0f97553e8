num_steps_per_env: 8
save_interval: 100
clip_actions: null
algorithm:
  class_name: Distillation
  gradient_length: 4
policy:
  rnn_type: gru
  rnn_hidden_dim: 3
  class_name: StudentTeacherRecurrent
  activation: elu
  student_hidden_dims:
  - 6
  - 4
  teacher_hidden_dims:
  - 2
empirical_normalization: true
