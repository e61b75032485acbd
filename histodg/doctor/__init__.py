"""Finds what this machine lacks, for `histodg doctor`. It must run where torch or OpenCV do not."""
