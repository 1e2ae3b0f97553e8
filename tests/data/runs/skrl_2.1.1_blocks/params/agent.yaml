seed: 0
models:
  separate: false
  policy:
    class: GaussianMixin
    network:
    - name: features
      input: OBSERVATIONS
      layers:
      - 6
      activations: relu
    - name: net
      input: features
      layers:
      - 4
      - 3
      activations:
      - tanh
      - selu
    output: 2 * tanh(ACTIONS)
  value:
    class: DeterministicMixin
    network:
    - name: features
      input: OBSERVATIONS
      layers:
      - 6
      activations: relu
    - name: net
      input: features
      layers:
      - 4
      - 3
      activations:
      - tanh
      - selu
    output: ONE
memory:
  class: RandomMemory
  memory_size: -1
agent:
  class: PPO
  rollouts: 4
  observation_preprocessor: RunningStandardScaler
  observation_preprocessor_kwargs: null
trainer:
  class: SequentialTrainer
  timesteps: 1
  close_environment_at_exit: false
