"""The settings' one schema, for YAML, `--set`, Flower's run config and strategy arguments."""
