"""Katydid's inference engine, inside a Python program."""

from . import ops
from ._engine import Engine
from ._errors import Error, InvalidRequest
from ._native import version as _version

__all__ = ["Engine", "Error", "InvalidRequest", "__version__", "ops"]
__version__ = _version
