/* Who called a runtime. */
#pragma once

#include "optap.h"

/* This thread's frames outside optap and the runtimes, innermost first, a line each: "n OFFSET MODULE" for native
 * code, with the offset in hexadecimal, and then "p LINE FILE" for Python. ring/callers.py reads it. */
optap_text optap_intern_caller(void);
