/* How a process reaches the collector: one message for each connection to a Unix socket. ring/inbox.py is the
 * other end. Safe in a signal handler, and shared with the watcher, which links nothing. Define _GNU_SOURCE first.
 *
 * An address is "FOLDER/TOKEN", the path of the session's control file. The socket is FOLDER/socket. For a process
 * that has changed its user, or whose folder is gone, it also has the folder's name in the abstract namespace.
 * Anyone can connect there, so each message begins with the token. */
#pragma once

#include <errno.h>
#include <fcntl.h>
#include <stdbool.h>
#include <stddef.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/un.h>
#include <unistd.h>

#define OPTAP_COMMAND_BYTES 1024
#define OPTAP_MOST_FILES 2 /* with one message */

#define CLOSE_ON_EXEC 1 /* MFD_CLOEXEC, which older C libraries lack */
#if !defined(SYS_memfd_create) && defined(__x86_64__) /* their headers may be older than the kernel */
#define SYS_memfd_create 319
#endif

enum waiting { WITHOUT_WAITING = SOCK_NONBLOCK, WAITING_BRIEFLY = 0 };

union passed_file {
    struct cmsghdr header;
    char space[CMSG_SPACE(OPTAP_MOST_FILES * sizeof(int))];
};

static inline int create_memory_file(const char *name) { return (int)syscall(SYS_memfd_create, name, CLOSE_ON_EXEC); }

static inline const char *last_part(const char *path, const char *end) {
    while (end > path && end[-1] != '/') end--;
    return end;
}

static inline bool connect_to(int line, const char *start, const char *end, bool abstract) {
    struct sockaddr_un name = {.sun_family = AF_UNIX};
    size_t length = (size_t)(end - start), size = offsetof(struct sockaddr_un, sun_path) + abstract + length;
    if (length + sizeof "socket" > sizeof name.sun_path) return false;
    memcpy(name.sun_path + abstract, start, length);
    if (!abstract) memcpy(name.sun_path + length, "socket", sizeof "socket");
    while (connect(line, (struct sockaddr *)&name, abstract ? (socklen_t)size : sizeof name) != 0)
        if (errno != EINTR) return false;
    return true;
}

/* Once optap is gone, any user could take its abstract name. Only root's children can become another user. */
static inline bool is_trusted(int line) {
    struct ucred peer;
    if (getsockopt(line, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer}) != 0) return false;
    errno = ECONNREFUSED;
    return peer.uid == 0 || peer.uid == geteuid();
}

/* Returns a connection, or -1. Then errno is ECONNREFUSED if there is no collector. */
static inline int dial(const char *address, enum waiting waiting) {
    const char *token = last_part(address, address + strlen(address));
    errno = ECONNREFUSED;
    int line = token > address ? socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | waiting, 0) : -1;
    if (line < 0) return -1;
    setsockopt(line, SOL_SOCKET, SO_SNDTIMEO, &(struct timeval){.tv_sec = 1}, sizeof(struct timeval));
    if (connect_to(line, address, token, false)) return line;
    if (errno != EAGAIN && connect_to(line, last_part(address, token - 1), token - 1, true) && is_trusted(line))
        return line;
    int cause = errno;
    close(line);
    errno = cause;
    return -1;
}

/* Enough of it for the collector to say which process this is, even after it has ended. */
static inline size_t read_own_command(char command[OPTAP_COMMAND_BYTES]) {
    int file = open("/proc/self/cmdline", O_RDONLY | O_CLOEXEC);
    if (file < 0) return 0;
    ssize_t length = read(file, command, OPTAP_COMMAND_BYTES);
    close(file);
    return length > 0 ? (size_t)length : 0;
}

static inline bool send_files(int line, const char *address, const char *kind, const char *text, const int *files,
                              size_t count) {
    const char *token = last_part(address, address + strlen(address));
    char command[OPTAP_COMMAND_BYTES];
    struct iovec parts[] = {
        {(void *)token, strlen(token) + 1},
        {(void *)kind, strlen(kind) + 1},
        {(void *)text, strlen(text) + 1},
        {command, !strcmp(kind, "ring") || !strcmp(kind, "unrecorded") ? read_own_command(command) : 0},
    };
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = sizeof parts / sizeof *parts};
    size_t bytes = count * sizeof *files;
    union passed_file passed = {{.cmsg_len = CMSG_LEN(bytes), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS}};
    if (count) {
        memcpy(CMSG_DATA(&passed.header), files, bytes);
        message.msg_control = &passed;
        message.msg_controllen = sizeof passed;
    }
    return sendmsg(line, &message, MSG_NOSIGNAL) >= 0;
}

/* `file` goes with the message unless it is -1. */
static inline bool send_message(int line, const char *address, const char *kind, const char *text, int file) {
    return send_files(line, address, kind, text, &file, file >= 0);
}

static inline bool post(const char *address, enum waiting waiting, const char *kind, const char *text, int file) {
    int line = dial(address, waiting);
    if (line < 0) return false;
    bool sent = send_message(line, address, kind, text, file);
    int cause = errno;
    close(line);
    errno = cause;
    return sent;
}
