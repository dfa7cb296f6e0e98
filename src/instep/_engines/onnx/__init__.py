"""Models as ONNX files, and those files on ONNX Runtime."""
