"""`mixed` under differential privacy: a fixed number of sums, each clipped and noised."""
