/* What the files that use HIP's tracer callback share. */
#pragma once

#include "hip.h"
#include "tracer_abi.h"

/* Marks the ids that optap gave. The others come from the program's own tool, and count up from one. */
#define OUR_ID (1ull << 63)

/* This thread has begun a HIP call, for whose tasks the records will bear `id`. */
void hip_tracer_call_began(uint64_t id);

/* HIP asks as it makes a task, on the calling thread, and again before it reports a finished one. */
bool hip_tracer_wants(uint32_t operation);

void hip_tracer_read(const struct tracer_task *task);
