"""Grids that run a ClientApp in this process or on Ray actors. They only move messages."""
