"""Files: definitions as CSV, TSV or XLSX, the whole state as safetensors, ONNX, Python source."""
