"""From files to groups."""
