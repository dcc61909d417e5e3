"""One example's way through a model, in the few operations that the C and ONNX exporters write."""
