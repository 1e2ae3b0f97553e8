params:
  model:
    name: discrete_a2c
  network:
    name: actor_critic
    separate: false
    space:
      discrete: null
    mlp:
      units:
      - 6
      - 4
      activation: relu
      initializer:
        name: default
  config:
    name: Task
    env_name: none
    normalize_input: true
