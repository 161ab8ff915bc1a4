/* The `optap` command, which setup.py builds. Python ignores SIGPIPE and SIGXFSZ as it starts, and keeps no note of what
 * they were. The profiled program must get them as they were, so this takes the note and then runs `_optap`. */
#define _GNU_SOURCE
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <unistd.h>

static int if_ignored(int number) {
    struct sigaction action;
    return sigaction(number, NULL, &action) == 0 && action.sa_handler == SIG_IGN ? number : 0;
}

int main(int count, char **arguments) {
    (void)count;
    char ignored[32], path[PATH_MAX + sizeof "_optap"];
    snprintf(ignored, sizeof ignored, "%d %d", if_ignored(SIGPIPE), if_ignored(SIGXFSZ));
    if (setenv("OPTAP_IGNORED_SIGNALS", ignored, 1) == 0 && realpath((const char *)getauxval(AT_EXECFN), path)) {
        strcpy(strrchr(path, '/') + 1, "_optap");
        execv(path, arguments);
    }
    perror("optap: cannot run _optap, which is installed beside this command");
    return 127;
}
