"""The blend that a fit keeps for each user, and its calibration, from sums over users."""
