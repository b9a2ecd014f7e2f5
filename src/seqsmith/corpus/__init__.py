"""From the files that the settings name to an audited token store."""
