"""`boosting`: gradient-boosted trees that are grown from sums over users."""
