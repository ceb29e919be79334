"""A schema by private selection: noisy counts where the rows are, and decisions from those."""
