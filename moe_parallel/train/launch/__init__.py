"""Starting the ranks of a run, making sure that they agree, and ending them together."""
