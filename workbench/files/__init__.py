"""Files: definitions as CSV, TSV or XLSX, and the whole state as safetensors."""
