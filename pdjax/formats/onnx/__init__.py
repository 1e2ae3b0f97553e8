"""Importing ONNX policies as JAX functions."""
