/* An aclnn operator is two calls: aclnnXGetWorkspaceSize plans it, and aclnnX launches the plan as one kernel. */
#pragma once

#include "optap.h"
#include "tensors.h"

#define MOST_INPUTS 6
#define MOST_OUTPUTS 3

typedef const aclTensor *Tensor;
typedef const aclScalar *Scalar;
typedef const aclTensorList *List;

/* aclOpExecutor. As on CANN, the arguments must live until the launch. Absent tensors are NULL. */
struct plan {
    const char *(*compute)(const struct plan *plan); /* returns NULL, or what is wrong with the data */
    Tensor in[MOST_INPUTS], out[MOST_OUTPUTS];
    List in_lists[MOST_INPUTS], out_list; /* instead, to compute once for each place in them */
    const aclScalarList *number_list;     /* gives number[0] for each place */
    double number[3];
    const aclIntArray *axes;
    double (*formula)(const double *inputs, const double *numbers); /* of an elementwise operator */
    double flops;                                                   /* on the matrix unit */
    struct kernel *kernel;
};

struct kernel {
    const char *name;
    void *function; /* loaded at its first launch */
};

int make_plan(struct plan plan, uint64_t *workspace_bytes, struct plan **made);
int launch_plan(struct plan *plan, void *stream);

#define SPREAD(...) __VA_ARGS__

/* What follows the parameters initialises the plan. */
#define OPERATOR(Name, parameters, ...)                                                                    \
    OPTAP_EXPORT int aclnn##Name##GetWorkspaceSize(SPREAD parameters, uint64_t *bytes, struct plan **made) { \
        static struct kernel kernel = {#Name, NULL};                                                       \
        return make_plan((struct plan){__VA_ARGS__, .kernel = &kernel}, bytes, made);                      \
    }                                                                                                      \
    OPTAP_EXPORT int aclnn##Name(void *workspace, uint64_t bytes, struct plan *plan, void *stream) {       \
        return launch_plan(plan, stream);                                                                  \
    }

/* Workspaces, precision modes and what an output's own shape and type say go unread. */
#pragma GCC diagnostic ignored "-Wunused-parameter"
