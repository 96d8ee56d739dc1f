"""Compiles a traced step: finds its rows, sorts its work into stages, and derives its programs.

It knows nothing about any cell or any device. ``docs/architecture.md`` has the design.
"""
