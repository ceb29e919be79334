"""Running experiments, and the folders and reports that they leave."""
