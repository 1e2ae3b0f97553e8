params:
  model:
    name: soft_actor_critic
  network:
    name: soft_actor_critic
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
      activation: relu
      initializer: *id001
    log_std_bounds:
    - -5
    - 2
  config:
    name: Task
    env_name: none
    normalize_input: true
