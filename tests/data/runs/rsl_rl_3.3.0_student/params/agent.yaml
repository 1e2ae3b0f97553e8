num_steps_per_env: 8
save_interval: 100
clip_actions: null
algorithm:
  class_name: Distillation
  gradient_length: 4
obs_groups:
  policy: &id001 !!python/tuple
  - policy
  teacher: *id001
policy:
  class_name: StudentTeacher
  activation: tanh
  student_hidden_dims:
  - 6
  - 4
  teacher_hidden_dims:
  - 2
  student_obs_normalization: true
