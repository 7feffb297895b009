"""Image and video input, and box rendering."""
