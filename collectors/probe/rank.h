/* A process's rank, as launchers give it. Shared with the watcher, which cannot rely on any one C library's strtol. */
#pragma once

#include <stdint.h>
#include <stdlib.h>

static inline int32_t rank_from_environment(void) {
    static const char *const variables[] = {"RANK",     "OPTAP_RANK", "OMPI_COMM_WORLD_RANK", "MV2_COMM_WORLD_RANK",
                                            "PMI_RANK", "PMIX_RANK",  "SLURM_PROCID"};
    for (size_t i = 0; i < sizeof variables / sizeof *variables; i++) {
        const char *text = getenv(variables[i]);
        while (text && (*text == ' ' || *text == '+')) text++;
        if (!text || !*text) continue;
        int64_t rank = 0;
        while (*text >= '0' && *text <= '9' && rank <= INT32_MAX) rank = 10 * rank + (*text++ - '0');
        if (!*text && rank <= INT32_MAX) return (int32_t)rank;
    }
    return 0;
}
