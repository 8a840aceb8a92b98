"""Model sources to ONNX and other formats, and input tensors. Runs in its own process."""
