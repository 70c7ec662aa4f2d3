"""The ops' limits that the plugins and `fusedlib advise` also need. It does not import torch."""

MOST_TOKENS_EACH = 8
"""Of one request in one step."""
HEAD_DIMS = range(16, 257, 2)
"""Of `decode_attention`."""
GEMV_TOKENS = 8
"""Up to this many, `linear` takes its GEMV."""
