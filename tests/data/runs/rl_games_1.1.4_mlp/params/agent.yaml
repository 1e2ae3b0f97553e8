params:
  model:
    name: continuous_a2c_logstd
  network:
    name: actor_critic
    separate: false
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
  config:
    name: Task
    env_name: none
    normalize_input: true
