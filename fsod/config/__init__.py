"""Validated user options and hyperparameters."""
