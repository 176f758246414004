/* Picks a set of kernels for this CPU. */
#include <stdatomic.h>
#include <strings.h>

#include "base/error.h"
#include "base/log.h"
#include "base/text.h"
#include "reduce/set.h"

#if defined(__x86_64__)
#include <cpuid.h>

static bool cpu_has_avx512(void)
{
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}

static bool cpu_has_avx2(void)
{
    unsigned eax, ebx, ecx, edx; /* clang's builtin does not know F16C */
    return __builtin_cpu_supports("avx2") && __get_cpuid(1, &eax, &ebx, &ecx, &edx) &&
           (ecx & bit_F16C);
}
#endif

static struct reduce_candidate built_in[] = {
#if defined(__x86_64__)
    {&reduce_avx512, cpu_has_avx512},
    {&reduce_avx2, cpu_has_avx2},
#elif defined(__aarch64__)
    {&reduce_neon},
#endif
    {&reduce_portable, NULL, CANDIDATE_SOUND},
};

static bool candidate_runs_here(const struct reduce_candidate *candidate)
{
    return !candidate->cpu_has || candidate->cpu_has();
}

/* Racing threads each verify, and get the same answer. A lock could be left held in a forked
 * child. */
static vb_status candidate_verify(struct reduce_candidate *candidate)
{
    if (candidate->state != CANDIDATE_SOUND) {
        TRY(reduce_verify(candidate->kernels));
        candidate->state = CANDIDATE_SOUND;
    }
    return VB_OK;
}

static bool candidate_is_usable(struct reduce_candidate *candidate)
{
    if (candidate->state == CANDIDATE_PASSED_OVER || !candidate_runs_here(candidate))
        return false;
    if (candidate_verify(candidate) == VB_OK)
        return true;
    if (atomic_exchange(&candidate->state, CANDIDATE_PASSED_OVER) != CANDIDATE_PASSED_OVER)
        log_warn("%s; using slower ones", vb_last_error());
    return false;
}

vb_status reduce_choose_among(struct reduce_candidate *candidates, size_t count, const char *name,
                              const struct reduce_kernels **kernels)
{
    char offered[64] = "";
    for (struct reduce_candidate *candidate = candidates; candidate < candidates + count;
         candidate++) {
        if (*name ? !candidate_runs_here(candidate) : !candidate_is_usable(candidate))
            continue;
        if (!*name || strcasecmp(name, candidate->kernels->name) == 0) {
            TRY(candidate_verify(candidate));
            *kernels = candidate->kernels;
            return VB_OK;
        }
        text_append(offered, sizeof offered, "%s%s", *offered ? ", " : "",
                    candidate->kernels->name);
    }
    return FAIL(VB_ERR_INVALID, "this CPU has no reduction kernels named \"%s\": choose from %s",
                name, offered);
}

vb_status reduce_choose(const char *name, const struct reduce_kernels **kernels)
{
    return reduce_choose_among(built_in, COUNT_OF(built_in), name, kernels);
}
