"""Facts about a graph, for the passes and the backends. Nothing here changes one."""
