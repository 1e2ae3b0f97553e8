seed: 0
models:
  separate: true
  policy:
    class: GaussianMixin
    network:
    - name: net
      input: OBSERVATIONS
      layers:
      - 6
      - 4
      activations: elu
    output: ACTIONS
  value:
    class: DeterministicMixin
    network:
    - name: net
      input: OBSERVATIONS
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
  observation_preprocessor: RunningStandardScaler
  observation_preprocessor_kwargs:
    clip_threshold: 3.0
trainer:
  class: SequentialTrainer
  timesteps: 1
  close_environment_at_exit: false
