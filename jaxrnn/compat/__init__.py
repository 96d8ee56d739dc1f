"""The recurrent calls of Chainer, Paddle and SystemDS, with their own layouts."""

from jaxrnn.compat import chainer, paddle, systemds

__all__ = ["chainer", "paddle", "systemds"]
