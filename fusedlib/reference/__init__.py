"""Plain PyTorch that several ops' references share: formats, quantisation, norms and RoPE.

A reference takes its op's arguments, with one leading token dimension, and checks none of them.
`precision=torch.float64` makes it the oracle: the roundings that the op defines stay, and all other
arithmetic is exact for our purposes.
"""
