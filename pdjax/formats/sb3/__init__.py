"""Importing Stable-Baselines3 agents, without torch."""
