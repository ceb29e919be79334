"""The built-in networks: each an `encoder` followed by a `classifier`."""
