"""Why a step takes as long as it does. Every moment of it is given one phase, one cause and, if known, one line."""
