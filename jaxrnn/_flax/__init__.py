"""What :mod:`jaxrnn.linen` and :mod:`jaxrnn.nnx` are built from."""
