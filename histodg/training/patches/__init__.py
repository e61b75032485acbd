"""Supplies the samples of runs that train on pixels."""
