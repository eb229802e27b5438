"""Reading rows from the files, folders and hub data sets that a user names."""
