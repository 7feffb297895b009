"""The scripts that produce the measurements in docs/."""
