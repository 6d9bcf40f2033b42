"""The operator handlers, one module per family. Importing this package registers them all."""

import importlib
import pkgutil

# The operators whose output shape depends on the values of their data.
DATA_DEPENDENT_OPERATORS = ("Compress", "NonMaxSuppression", "NonZero", "Unique")

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
