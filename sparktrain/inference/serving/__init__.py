"""A fitted model as one function from raw values to scores. It serves single rows, and is traced into ONNX."""
