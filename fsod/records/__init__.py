"""Stored formats: run records, model metadata and their migrations."""
