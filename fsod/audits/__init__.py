"""Verifying each claim of a run's record against its files."""
