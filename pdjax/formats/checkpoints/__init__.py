"""The training checkpoints of rsl_rl, rl_games and skrl, read as data."""
