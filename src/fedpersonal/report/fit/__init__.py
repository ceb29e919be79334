"""The report of a fit, which is written for someone who never ran an experiment."""
