"""NJUNMT's YAML files and trained models."""
