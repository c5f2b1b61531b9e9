"""The way in from ONNX files, without PyTorch. A warm start imports nothing of onnx either."""
