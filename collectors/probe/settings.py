"""How Python code in the profiled program learns its settings. Needs only the standard library of 3.9."""

from __future__ import annotations

import os
from collections import ChainMap

# Each `optap attach` has its own copy of this module, and puts its settings in front: the environment stays as it is.
settings: ChainMap[str, str] = ChainMap(os.environ)

# `optap attach` also gives the path of each library by its name, so that the program never runs a compiler.
built_ahead: dict[str, str] = {}
