"""Goes from a cohort to a model in one command, through the ordinary pipeline."""
