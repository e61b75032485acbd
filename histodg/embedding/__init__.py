"""Runs frozen backbones for training, diagnosis and saved models, and stores their features."""
