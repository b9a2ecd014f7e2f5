"""Other tools' commands, as our settings. They hold no training logic."""
