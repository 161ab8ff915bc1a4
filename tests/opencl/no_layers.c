/* Preloaded, this makes the loader behave like one that knows no layers. */
#define _GNU_SOURCE
#include <stdlib.h>
#include <string.h>

char *getenv(const char *name) { return strcmp(name, "OPENCL_LAYERS") ? secure_getenv(name) : NULL; }
