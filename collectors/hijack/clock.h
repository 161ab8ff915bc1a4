/* Maps a device's clock onto the host's CLOCK_MONOTONIC, with offset and drift, in fixed memory. C and C++.
 *
 * Map a task's start only, and report the duration that the device measured. A zeroed struct is an
 * empty clock. The caller serializes access. Both clocks count nanoseconds, so scale ticks first. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* The tightest sample of each period is kept, for this many periods that had one. */
#define OPTAP_CLOCK_PERIODS 16
#define OPTAP_CLOCK_PERIOD_NS 250000000

#define OPTAP_CLOCK_NOISE_NS 50.0    /* the error of even a paired reading */
#define OPTAP_CLOCK_USUAL_DRIFT 1e-4 /* close or loose samples must not suggest much more */
#define OPTAP_CLOCK_WANDER 2e-7      /* drift itself changes, so a sample loses worth with age */
#define OPTAP_CLOCK_MAX_DRIFT 1e-2   /* a miss beyond this rate plus the margin means that a clock was set */
#define OPTAP_CLOCK_JUMP_NS 1e6

struct optap_clock_sample {
    uint64_t device_ns;
    int64_t host_ns;  /* the middle of its bracket */
    int64_t slack_ns; /* half the bracket's width */
};

struct optap_clock {
    struct optap_clock_sample samples[OPTAP_CLOCK_PERIODS];
    uint32_t used, newest;
    int64_t period_start_ns;
    double correction_ns; /* the fitted line's distance from the newest sample */
    double drift;         /* host nanoseconds per device nanosecond, less one */
};

static inline bool optap_clock_ready(const struct optap_clock *clock) { return clock->used != 0; }

/* Zero, which the collector counts as an invalid time, until there is a sample. */
static inline int64_t optap_clock_to_host(const struct optap_clock *clock, uint64_t device_ns) {
    if (!optap_clock_ready(clock)) return 0;
    const struct optap_clock_sample *anchor = &clock->samples[clock->newest];
    /* Only differences pass through doubles: a whole timestamp would lose its last digits. */
    uint64_t elapsed = device_ns - anchor->device_ns;
    int64_t adjustment = (int64_t)(clock->correction_ns + clock->drift * (double)(int64_t)elapsed);
    return (int64_t)((uint64_t)anchor->host_ns + elapsed + (uint64_t)adjustment);
}

/* Weighted least squares of the offset over device time, with the slope pulled towards zero. */
static inline void optap_clock_fit(struct optap_clock *clock) {
    const struct optap_clock_sample *anchor = &clock->samples[clock->newest];
    double total = 0, mean_x = 0, mean_y = 0, xx = 0, xy = 0;
    for (uint32_t i = 0; i < clock->used; i++) {
        const struct optap_clock_sample *sample = &clock->samples[i];
        double x = (double)(int64_t)(sample->device_ns - anchor->device_ns);
        double y = (double)(sample->host_ns - anchor->host_ns) - x;
        double error = (double)sample->slack_ns + OPTAP_CLOCK_NOISE_NS, aging = x * OPTAP_CLOCK_WANDER;
        double weight = 1 / (error * error + aging * aging), dx = x - mean_x;
        total += weight;
        mean_x += dx * weight / total;
        mean_y += (y - mean_y) * weight / total;
        xx += weight * dx * (x - mean_x);
        xy += weight * dx * (y - mean_y);
    }
    double drift = xy / (xx + 1 / (OPTAP_CLOCK_USUAL_DRIFT * OPTAP_CLOCK_USUAL_DRIFT));
    if (drift > OPTAP_CLOCK_MAX_DRIFT) drift = OPTAP_CLOCK_MAX_DRIFT;
    if (drift < -OPTAP_CLOCK_MAX_DRIFT) drift = -OPTAP_CLOCK_MAX_DRIFT;
    clock->drift = drift;
    clock->correction_ns = mean_y - drift * mean_x;
}

static inline bool optap_clock_jumped(const struct optap_clock *clock, const struct optap_clock_sample *sample) {
    const struct optap_clock_sample *anchor = &clock->samples[clock->newest];
    double elapsed = (double)(sample->host_ns - anchor->host_ns);
    double miss = (double)(int64_t)(sample->device_ns - anchor->device_ns) - elapsed;
    return __builtin_fabs(miss) > (double)(sample->slack_ns + anchor->slack_ns) + OPTAP_CLOCK_JUMP_NS +
                                      __builtin_fabs(elapsed) * OPTAP_CLOCK_MAX_DRIFT;
}

/* The device's clock read `device_ns` at some moment between the two host times; for a paired reading,
 * pass the same time twice. Cheap enough for every launch, since most samples change nothing. */
static inline void optap_clock_observe(struct optap_clock *clock, int64_t host_before_ns, uint64_t device_ns,
                                       int64_t host_after_ns) {
    if (host_after_ns < host_before_ns) return;
    int64_t slack_ns = (host_after_ns - host_before_ns) / 2;
    struct optap_clock_sample sample = {device_ns, host_before_ns + slack_ns, slack_ns};
    if (clock->used && sample.host_ns < clock->period_start_ns) return; /* its period is over */
    if (clock->used && optap_clock_jumped(clock, &sample)) clock->used = 0;
    if (!clock->used || sample.host_ns - clock->period_start_ns >= OPTAP_CLOCK_PERIOD_NS) {
        clock->newest = clock->used ? (clock->newest + 1) % OPTAP_CLOCK_PERIODS : 0;
        if (clock->used < OPTAP_CLOCK_PERIODS) clock->used++;
        clock->period_start_ns = sample.host_ns;
    } else if (slack_ns >= clock->samples[clock->newest].slack_ns) {
        return;
    }
    clock->samples[clock->newest] = sample;
    optap_clock_fit(clock);
}
