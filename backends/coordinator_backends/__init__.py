"""The stores that coordinator ships with, one module or folder each."""
