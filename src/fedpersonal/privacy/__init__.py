"""Differential privacy: its settings, the budget, the noise and what is clipped."""
