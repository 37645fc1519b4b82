"""Judging a collective library, or tensor-parallel operators, through a small adapter class."""
