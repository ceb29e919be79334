"""The maths, on plain tensors. Nothing here knows of nodes, messages or settings files."""
