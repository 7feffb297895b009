"""Dataset readers, duplicate and scene detection, splits and task sampling."""
