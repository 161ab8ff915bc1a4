/* What the files that use rocprofiler-sdk share. */
#pragma once

#include "hip.h"
#include "sdk_abi.h"

/* The SDK may also come across this library by itself, when it searches for another tool. */
bool hip_tool_is_offered(void);

/* The SDK will report no more. The reason is told if a kernel then gets no device time; NULL needs no warning. */
void hip_sdk_stands_down(const char *format, ...) __attribute__((format(printf, 1, 2)));

sdk_agents_callback hip_note_agents;
sdk_buffer_callback hip_read_records;

/* Keeps what the calling thread is doing, for the record that will bear the returned ticket. */
uint64_t hip_issue_ticket(void);
