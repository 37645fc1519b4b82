"""Judging a loss: its cases, the bounds on rounding, and the catalogue of known mistakes."""
