"""`mixed`: a mixed-effects model that is fitted from sums over users."""
