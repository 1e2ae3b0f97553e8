"""Distillation algorithms as pure `(init, step)` pairs."""
