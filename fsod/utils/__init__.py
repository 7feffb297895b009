"""Files, paths, threads, processes and devices."""
