"""A model for each user of someone's own data: fit, predict and adapt."""
