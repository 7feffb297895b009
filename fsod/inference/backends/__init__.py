"""One inference backend for each runtime."""
