"""Holds the parts of a method that act around its rule: on weights, features or answers."""
