"""The inference path that prediction, evaluation and validation share."""
