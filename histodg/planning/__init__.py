"""From settings to runs: methods, search spaces and keys."""
