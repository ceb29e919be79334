"""Grids that run a ClientApp in this process, its forks or Ray actors. They only move messages."""
