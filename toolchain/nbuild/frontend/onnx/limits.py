"""Size limits on a model. `ir.tensor` limits one tensor, and `common.constants` one table."""

MAX_MODEL_BYTES = 2 << 30  # including external data; the limit of Protocol Buffers
MAX_NODES = 100_000  # after inlining every function call
MAX_NESTING_DEPTH = 24  # of subgraphs and function calls
MAX_RANK = 16
MAX_UNROLLED_NODES = 40_000  # over all iterations of the loops that are evaluated at build time
SUPPORTED_OPSETS = range(7, 30)

# The constant-folding budget in elements: a base amount, plus an amount per stored element.
BASE_FOLDING_BUDGET = 1 << 25
FOLDING_BUDGET_PER_ELEMENT = 32
