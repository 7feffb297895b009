"""The value types that the other subpackages share."""
