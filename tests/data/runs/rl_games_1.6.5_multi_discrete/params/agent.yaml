params:
  model:
    name: multi_discrete_a2c
  network:
    name: actor_critic
    separate: true
    space:
      multi_discrete: null
    mlp:
      units:
      - 6
      - 4
      activation: tanh
      initializer:
        name: default
  config:
    name: Task
    env_name: none
    normalize_input: true
