"""The parts of experiments/tables.py."""
