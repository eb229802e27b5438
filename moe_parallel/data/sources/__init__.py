"""From the files, folders and hub data sets that a user names to their rows."""
