"""One self-contained HTML page about one run or several. It has no script, and loads nothing."""
