"""Whole jobs: these compile, read the clock, print and decide when to stop."""
