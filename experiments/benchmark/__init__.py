"""The parts of experiments/speed.py."""
