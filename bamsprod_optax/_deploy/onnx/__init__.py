"""Writes a model as ONNX."""
