"""The built-in networks, and the models that hold counts, trees or rows."""
