"""Operator lowerings that do not depend on a model format.

They take a `Builder`, views and plain Python values. An invalid operand raises ValueError,
TypeError or IndexError, to which the importer adds the name of the node.

Unless a function says otherwise, an image is `[batch, channels, *spatial]`. That is only the order
of the view's axes: a permuted view costs nothing, and the builder chooses the layout in memory.
"""
