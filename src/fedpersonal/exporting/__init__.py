"""`export`: a model as ONNX, with all that it takes to use it without fedpersonal."""
