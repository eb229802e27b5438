"""The options of every command, in groups, and their values from flags and YAML files. Importing it loads no torch."""
