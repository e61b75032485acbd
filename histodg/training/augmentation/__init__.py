"""Augments patches. Draws are made on the host, and applied there or on the device."""
