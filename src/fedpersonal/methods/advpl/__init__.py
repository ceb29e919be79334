"""AdvPL, adversarial personalized learning, and its baselines. Start with `method.py`."""
