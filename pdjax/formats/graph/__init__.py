"""Imported networks as graphs of ONNX's operators, whichever kind of file they came from."""
