"""Writes a model for another tool, and checks it in that tool."""
