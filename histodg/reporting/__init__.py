"""`histodg report` and `histodg forget`: from a workspace and options to the runs of a report."""
