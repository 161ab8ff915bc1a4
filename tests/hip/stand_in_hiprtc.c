/* Stands in for libhiprtc. Every source compiles to the one code object that the stand-in HIP loads. */
#include <string.h>

int hiprtcCreateProgram(const char **program, const char *source) { return !(*program = source); }
int hiprtcCompileProgram(const char *program) { return 0; }
int hiprtcGetCodeSize(const char *program, size_t *size) { return !(*size = sizeof "code"); }
int hiprtcGetCode(const char *program, char *code) { return !strcpy(code, "code"); }
