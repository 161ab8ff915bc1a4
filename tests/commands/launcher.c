/* Starts `program argument` in the way that argv[1] names, with an empty environment, and exits as it does. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#define IS(name) (strcmp(argv[1], name) == 0)

int main(int argc, char **argv) {
    char *program = argv[2], **arguments = argv + 2, *none[] = {NULL}, line[4096];
    int status = argc;
    pid_t child;
    clearenv();
    snprintf(line, sizeof line, "'%s' '%s' && echo \"it's $0\"", program, argv[3]);
    if (IS("execve")) execve(program, arguments, none);
    if (IS("execv")) execv(program, arguments);
    if (IS("execvp")) execvp(program, arguments);
    if (IS("execvpe")) execvpe(program, arguments, none);
    if (IS("execl")) execl(program, program, argv[3], NULL);
    if (IS("execlp")) execlp(program, program, argv[3], NULL);
    if (IS("execle")) execle(program, program, argv[3], NULL, none);
    if (IS("fexecve")) fexecve(open(program, O_RDONLY), arguments, none);
    if (IS("execveat")) execveat(AT_FDCWD, program, arguments, none, 0);
    if (IS("system call")) syscall(SYS_execve, program, arguments, none);
    if (IS("vfork") && vfork() == 0) execve(program, arguments, none);
    if (IS("posix_spawn")) posix_spawn(&child, program, NULL, NULL, arguments, none);
    if (IS("posix_spawnp")) posix_spawnp(&child, program, NULL, NULL, arguments, none);
    if (IS("system")) return system(line) != 0;
    if (IS("popen")) {
        FILE *output = popen(line, "r");
        while (fgets(line, sizeof line, output)) fputs(line, stdout);
        return pclose(output) != 0;
    }
    return wait(&status) < 0 || status != 0;
}
