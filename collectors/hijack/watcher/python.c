/* Makes each CPython process known to the collector, which then watches it from outside. */
#define _GNU_SOURCE
#include "python.h"

#include <limits.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>

#include "../interpose/tables.h"
#include "channel.h"
#include "rank.h"

#define MOST_COLLECTIONS (1u << 16)
#define SET_PTRACER 0x59616d61 /* PR_SET_PTRACER, which older headers lack */

/* glibc's pthread_atfork is a static wrapper around this. */
extern int __register_atfork(void (*)(void), void (*)(void), void (*)(void), void *) __attribute__((weak));
extern int Py_IsInitialized(void) __attribute__((weak));

struct python python;
struct python_file *python_file;

static char address[PATH_MAX];
static module_maker *make_posix;

/* ---- Announcing ---- */

static size_t file_bytes(uint32_t capacity) { return sizeof(struct python_file) + capacity * sizeof(struct collection); }

static struct python_file *map_new_file(int file) {
    struct rlimit file_size; /* passing it would raise SIGXFSZ */
    if (file < 0 || flock(file, LOCK_EX) != 0 || getrlimit(RLIMIT_FSIZE, &file_size) != 0) return NULL;
    uint32_t capacity = MOST_COLLECTIONS;
    while (capacity && file_bytes(capacity) > file_size.rlim_cur) capacity /= 2;
    if (!capacity || ftruncate(file, (off_t)file_bytes(capacity)) != 0) return NULL;
    struct python_file *mapped = mmap(NULL, file_bytes(capacity), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (mapped == MAP_FAILED) return NULL;
    *mapped = (struct python_file){.pid = getpid(), .rank = rank_from_environment(), .capacity = capacity,
                                   .runtime_address = (uintptr_t)python._PyRuntime};
    memcpy(mapped->version, python.version, sizeof python.version);
    return mapped;
}

static void withdraw(void) {
    struct python_file *mapped = python_file;
    python_file = NULL;
    if (mapped) munmap(mapped, file_bytes(mapped->capacity));
}

/* Yama also guards the file that says which system call a thread is in. A process can name only one that may look, so
 * this is done only before the program has had a chance to. */
static void let_look(int line) {
    struct ucred peer;
    if (getsockopt(line, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer}) == 0 && peer.pid > 0)
        prctl(SET_PTRACER, (unsigned long)peer.pid, 0, 0, 0);
}

/* A program that embeds Python has run code of its own by now, such as MPI_Init. */
static bool is_python_command(void) {
    char path[PATH_MAX];
    ssize_t length = readlink("/proc/self/exe", path, sizeof path - 1);
    path[length > 0 ? length : 0] = 0;
    return strncmp(last_part(path, path + strlen(path)), "python", strlen("python")) == 0;
}

/* A process may always open its own memory, where Yama or a change of user would keep the collector out. That goes
 * only to root or to its own user: once optap is gone, anybody could make a folder of the same name. */
static void announce(bool is_new) {
    int program_errno = errno;
    withdraw();
    int line = is_sandboxed() ? -1 : dial(address, WITHOUT_WAITING);
    if (line >= 0 && is_trusted(line)) {
        if (is_new) let_look(line);
        int files[] = {create_memory_file("optap-python"), open("/proc/self/mem", O_RDONLY | O_CLOEXEC)};
        python_file = map_new_file(files[0]);
        if (python_file && !send_files(line, address, "python", "", files, files[1] < 0 ? 1 : 2)) withdraw();
        for (int i = 0; i < 2; i++)
            if (files[i] >= 0) close(files[i]);
    }
    if (line >= 0) close(line);
    errno = program_errno;
}

static void announce_child(void) {
    if (python_file) announce(true);
}

static void read_version(void) {
    const char *text = python.Py_GetVersion();
    for (size_t part = 0; part < sizeof python.version; part++, text += *text == '.')
        for (python.version[part] = 0; *text >= '0' && *text <= '9'; text++)
            python.version[part] = (uint8_t)(10 * python.version[part] + *text - '0');
}

static void join(const char *collector, bool is_new) {
    static bool follows_forks;
    if (!collector || strlen(collector) >= sizeof address || !__register_atfork) return;
    if (!follows_forks && !(follows_forks = __register_atfork(NULL, NULL, announce_child, NULL) == 0)) return;
    strcpy(address, collector);
    read_version();
    if (!python_file) announce(is_new && is_python_command());
    if (python_file) time_collections();
}

/* For optap.profile(), which calls these with the GIL. */
EXPORT void optap_join_python(const char *collector) {
    withdraw();
    accept_sandbox();
    if (python._PyRuntime) join(collector, false);
}

EXPORT void optap_leave_python(void) {
    const char *warning = "the program emptied gc.callbacks, so later garbage collections are missing: use `optap run`";
    if (!stop_timing_collections() && !is_sandboxed()) post(address, WAITING_BRIEFLY, "warning", warning, -1);
    withdraw();
}

/* ---- Getting in ---- */

struct builtin_module *builtin_module(const char *name) {
    for (struct builtin_module *each = *python.PyImport_Inittab; each->name; each++)
        if (strcmp(each->name, name) == 0) return each;
    return NULL;
}

/* Every interpreter makes this module as it starts, with the GIL, whatever its options. An audit hook would come as
 * early, but cannot be removed, and slows down `id` and `sys._getframe`. */
static py_object *join_and_make_posix(void) {
    if (python.PyInterpreterState_Get() == python.PyInterpreterState_Main()) join(setting("OPTAP_RINGS"), true);
    return make_posix();
}

static bool look_up(const loaded_object *library, struct python *found) {
#define AS_PLACE(type, name, ...) {#name, &found->name},
    const struct {
        const char *name;
        void *place;
    } wanted[] = {AS_PLACE(, PyErr_FormatUnraisable, ) PYTHON_FUNCTIONS(AS_PLACE) PYTHON_VARIABLES(AS_PLACE)};
    size_t count = sizeof wanted / sizeof *wanted, missing = count - 1; /* the first may be */
    struct symbols symbols = optap_symbols_of(library);
    for (const Elf64_Sym *symbol = symbols.begin; symbol < symbols.end; symbol++) {
        const char *name = symbols.names + symbol->st_name;
        if (symbol->st_shndx == SHN_UNDEF || name[*name == '_'] != 'P') continue;
        for (size_t i = 0; i < count; i++) {
            if (name[2] != wanted[i].name[2] || strcmp(name, wanted[i].name) != 0) continue;
            memcpy(wanted[i].place, &(uintptr_t){library->dlpi_addr + symbol->st_value}, sizeof(uintptr_t));
            missing -= i > 0;
        }
    }
    return !missing;
}

void recognise_python(const loaded_object *library) {
    bool is_program = !library->dlpi_name || !*library->dlpi_name;
    if (python._PyRuntime || !(is_program ? Py_IsInitialized != NULL : is_library(library, "libpython3*"))) return;
    struct python found = {0};
    if (!look_up(library, &found)) return;
    python = found;
    struct builtin_module *posix = builtin_module("posix");
    if (!posix || !is_preloaded()) return;
    make_posix = posix->make;
    posix->make = join_and_make_posix;
    prepare_to_hide_callback();
}
