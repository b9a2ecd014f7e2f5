"""Eole's configuration files."""
