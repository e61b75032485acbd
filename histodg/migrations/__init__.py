"""Code that only serves what earlier releases stored. It runs on loading or upgrading."""
