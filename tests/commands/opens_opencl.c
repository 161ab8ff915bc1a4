/* Makes an OpenCL buffer, then prints "waiting" and reads a line. */
#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>
#include <stdio.h>

int main(void) {
    cl_context context = clCreateContextFromType(NULL, CL_DEVICE_TYPE_ALL, NULL, NULL, NULL);
    if (!clCreateBuffer(context, CL_MEM_READ_WRITE, 64, NULL, NULL)) return 1;
    puts("waiting");
    fflush(stdout);
    return getchar() > '\n';
}
