/* Which Python line and nn.Module are calling an op. frames.c is built against the program's own Python. */
#ifndef OPTAP_FRAMES_H
#define OPTAP_FRAMES_H

#include "optap.h"

#ifdef __cplusplus
extern "C" {
#endif

/* A text that lasts as long as the process. */
struct optap_label {
    uint64_t hash;
    char *text;
};

/* Where in its Python code a thread is. */
struct optap_position {
    const void *frame;
    int instruction;
};

/* Either may be NULL. */
struct optap_site {
    const struct optap_label *line; /* the number, a newline and the file */
    const struct optap_label *module; /* its path, a newline and the classes of the modules on that path */
};

/* Given the position and site of the op around this one, or zeros, updates both for the calling thread. */
typedef void optap_site_finder(struct optap_position *position, struct optap_site *site);
OPTAP_EXPORT optap_site_finder optap_find_site;

/* Where the calling thread is: the innermost frame of the program's own code, and the innermost inside that of an
 * installed package other than PyTorch. The text has the line, function and file of the first, then the line and file
 * of the second, with \x1f between them. A thread that runs none of the program's code gets `otherwise`, if given. */
typedef const struct optap_label *optap_caller_finder(const struct optap_label *otherwise);
OPTAP_EXPORT optap_caller_finder optap_find_caller;

#ifdef __cplusplus
}
#endif

#endif
