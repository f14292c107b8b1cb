"""Functions from graph to graph, one job a file."""
