"""The command line: arguments and display. The work is done by the Python interface."""
