"""From the graph to MIL text and the plan."""
