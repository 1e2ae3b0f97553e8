seed: 0
models:
  separate: true
  policy:
    class: CategoricalMixin
    network:
    - name: net
      input: STATES
      layers:
      - 6
      - 4
      activations: selu
    output: ACTIONS
  value:
    class: DeterministicMixin
    network:
    - name: net
      input: STATES
      layers:
      - 6
      - 4
      activations: selu
    output: ONE
memory:
  class: RandomMemory
  memory_size: -1
agent:
  class: PPO
  rollouts: 4
  state_preprocessor: RunningStandardScaler
  state_preprocessor_kwargs: null
trainer:
  class: SequentialTrainer
  timesteps: 1
  close_environment_at_exit: false
