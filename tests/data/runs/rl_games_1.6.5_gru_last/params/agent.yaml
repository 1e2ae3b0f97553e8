params:
  model:
    name: continuous_a2c_logstd
  network:
    name: actor_critic
    separate: true
    space:
      continuous:
        mu_activation: None
        sigma_activation: None
        fixed_sigma: true
        mu_init: &id001
          name: default
        sigma_init: *id001
    mlp:
      units:
      - 6
      - 4
      activation: elu
      initializer: *id001
    rnn:
      name: gru
      units: 3
      layers: 1
      concat_input: true
      concat_output: true
      layer_norm: true
  config:
    name: Task
    env_name: none
    normalize_input: true
    clip_actions: false
