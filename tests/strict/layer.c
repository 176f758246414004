/* The layer's state: breaches, faults and the objects that are alive. */
#include "tests/strict/layer.h"

#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

_Static_assert(RANKS_MAX * sizeof(struct nic) <= JOB_SHARED_BYTES / 2, "tests keep the first half");

static const char *const kind_names[] = {
    "device list",      "context",       "protection domain",    "completion channel",
    "completion queue", "memory region", "shared receive queue", "queue pair"};

struct layer layer;
jmp_buf *strict_catcher;
char strict_breach_text[256];

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct object objects[2 * REGIONS_MAX];
static size_t objects_used;
static struct fault injected;
static unsigned occurrences[VERB_COUNT];
static struct delay delay;
static atomic_uint delays_begun, delays_ended;

bool layer_lock(void)
{
    CHECK_THAT(layer.nic, "a verbs call came before strict_plug");
    return pthread_mutex_lock(&lock) == 0;
}

void layer_unlock(bool *held)
{
    pthread_mutex_unlock(&lock);
}

void breach(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(strict_breach_text, sizeof strict_breach_text, format, arguments);
    va_end(arguments);
    jmp_buf *catcher = strict_catcher;
    if (!catcher)
        check_fail("strict device", "%s", strict_breach_text);
    strict_catcher = NULL;
    pthread_mutex_unlock(&lock);
    longjmp(*catcher, 1);
}

void strict_plug(int rank, const struct profile *profile)
{
    CHECK(rank < RANKS_MAX);
    memset(&layer, 0, sizeof layer);
    layer.nics = (struct nic *)((char *)job_shared() + JOB_SHARED_BYTES / 2);
    layer.nic = memset(&layer.nics[rank], 0, sizeof(struct nic));
    injected = (struct fault){0};
    delay = (struct delay){0};
    memset(occurrences, 0, sizeof occurrences);

    struct profile *own = memcpy(&layer.nic->profile, profile, sizeof *profile);
    own->mtu = own->mtu ? own->mtu : IBV_MTU_4096;
    own->max_qp_wr = own->max_qp_wr ? own->max_qp_wr : QUEUE_MAX;
    own->max_cqe = own->max_cqe ? own->max_cqe : 16384;
    own->max_sge = own->max_sge ? own->max_sge : SGE_MAX;
    own->max_msg_sz = own->max_msg_sz ? own->max_msg_sz : 8 * MIB;
    own->max_mr_size = own->max_mr_size ? own->max_mr_size : SIZE_MAX;
}

vb_comm *strict_join(int rank, struct profile profile)
{
    strict_plug(rank, &profile);
    return job_join();
}

void strict_leave(vb_comm *comm)
{
    MUST(vb_finalize(comm));
    strict_check_no_leaks();
}

/* ---- Faults ---- */

void strict_inject(struct fault fault)
{
    LOCKED;
    injected = fault;
}

unsigned strict_occurrences(enum verb verb)
{
    LOCKED;
    return occurrences[verb];
}

bool strict_struck(int rank)
{
    return layer.nics[rank].struck;
}

bool strikes(enum verb verb)
{
    unsigned occurrence = ++occurrences[verb];
    if (verb != injected.verb || occurrence < injected.first ||
        occurrence - injected.first >= injected.times)
        return false;
    layer.nic->struck = true;
    if (injected.loses_spare)
        events_raise(IBV_EVENT_DEVICE_FATAL, SPARE_PORT);
    errno = injected.error;
    return true;
}

bool refuses(enum verb verb)
{
    if (layer.dead)
        errno = EIO;
    return strikes(verb) || layer.dead;
}

int released(enum verb verb, int result)
{
    CHECK_THAT(result == 0, "Soft-RoCE did not release an object: %s", strerror(result));
    return refuses(verb) ? errno : 0;
}

/* ---- Delays ---- */

void strict_delay(struct delay wanted)
{
    LOCKED;
    delay = wanted;
    delays_begun = delays_ended = 0;
}

unsigned strict_delays_begun(void)
{
    return delays_begun;
}

unsigned strict_delays_ended(void)
{
    return delays_ended;
}

static int begin_delay(enum slow_command command, size_t bytes)
{
    LOCKED;
    if (!(delay.commands & command) || bytes < delay.bytes_min || delays_begun == delay.times)
        return 0;
    delays_begun++;
    return delay.milliseconds;
}

void take_time(enum slow_command command, size_t bytes)
{
    int milliseconds = begin_delay(command, bytes);
    if (milliseconds) {
        sleep_ms(milliseconds);
        delays_ended++;
    }
}

/* ---- Objects ---- */

struct object *object_add(struct object object)
{
    CHECK_THAT(object.handle, "Soft-RoCE gave no %s: %m", kind_names[object.kind]);
    size_t index = 0;
    while (index < objects_used && objects[index].handle)
        index++;
    CHECK(index < COUNT_OF(objects));
    objects_used = MAX(objects_used, index + 1);
    objects[index] = object;
    return &objects[index];
}

struct object *object_find(enum kind kind, const void *handle)
{
    for (size_t i = 0; handle && i < objects_used; i++)
        if (objects[i].handle == handle && objects[i].kind == kind)
            return &objects[i];
    breach("a %s is used that does not exist", kind_names[kind]);
}

void object_remove(enum kind kind, const void *handle)
{
    struct object *object = object_find(kind, handle);
    REQUIRE(!object->events, "a %s is destroyed with %u unacknowledged events", kind_names[kind],
            object->events);
    for (const struct object *child = objects; child < objects + objects_used; child++)
        for (size_t i = 0; child->handle && i < COUNT_OF(child->parents); i++)
            REQUIRE(child->parents[i] != handle, "a %s is destroyed before its %s",
                    kind_names[kind], kind_names[child->kind]);
    object->handle = NULL;
}

void strict_check_no_leaks(void)
{
    LOCKED;
    for (size_t i = objects_used; i--;)
        REQUIRE(!objects[i].handle, "a %s has leaked", kind_names[objects[i].kind]);
}
