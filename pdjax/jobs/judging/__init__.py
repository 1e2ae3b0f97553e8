"""Choosing among a job's policies, and when to stop, without the reported episodes."""
