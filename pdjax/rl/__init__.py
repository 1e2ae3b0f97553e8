"""Reinforcement learners, as pure `(init, step)` pairs."""
