models:
  policy:
    hiddens:
    - 6
    - 4
    hidden_activation:
    - elu
    - tanh
    output_activation: tanh
    output_scale: 1.5
    clip_actions: false
    clip_log_std: true
    min_log_std: -20
    max_log_std: 2
    initial_log_std: 0
    input_shape: Shape.STATES
    output_shape: Shape.ACTIONS
