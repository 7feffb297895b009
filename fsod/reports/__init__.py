"""Offline HTML reports of runs and studies. This subpackage does not import PyTorch."""
