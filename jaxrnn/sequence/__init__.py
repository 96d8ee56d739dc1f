"""Operations on batches of sequences, padded or stored end to end."""

from jaxrnn.sequence._ragged import Ragged, pad, unpad

__all__ = ["Ragged", "pad", "unpad"]
