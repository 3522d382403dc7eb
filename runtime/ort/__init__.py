"""Opening and running a model in onnxruntime."""
