"""Every setting, declared once, and how the ones that a user leaves out are chosen."""
