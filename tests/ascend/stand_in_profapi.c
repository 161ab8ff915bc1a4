/* A stand-in for libprofapi.so, to which the runtime reports each task. As in CANN, the reports go to whoever has
 * registered a callback, and only otherwise to CANN's own profiler. With -DFRONT_END it is libmsprofiler.so. */
#include "stand_in.h"

int ProfAclInit(int caller, const char *folder, size_t length);

#ifdef FRONT_END
int aclprofInit(const char *folder, size_t length) { return ProfAclInit(0, folder, length); }
#else
static task_listener *listener;
static bool profiling;
static int profiled;

int MsprofRegisterProfileCallback(task_listener *callback) { return listener = callback, 0; }

void stand_in_report(const struct task *task) {
    task_listener *diverted = listener;
    if (diverted) diverted(task);
    else profiled += profiling;
}

int stand_in_profiled_tasks(void) { return profiled; }

/* aclInit always calls this, with 0xFF if its settings ask for no profile. */
int MsprofInit(uint32_t source, void *settings, uint32_t bytes) { return profiling |= source != 0xFF, 0; }
int ProfAclInit(int caller, const char *folder, size_t length) { return profiling = true, 0; }
#endif
