"""Policies that are ordinary Python, and so run on the host."""
