seed: 0
models:
  separate: false
  policy:
    class: GaussianMixin
    network:
    - name: net
      input: STATES
      layers:
      - 6
      - 4
      activations: elu
    output: ACTIONS
    max_log_std: 0.0
  value:
    class: DeterministicMixin
    network:
    - name: net
      input: STATES
      layers:
      - 6
      - 4
      activations: elu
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
