/* A simulator for the membership protocol, as FoundationDB and TigerBeetle have for theirs.
 *
 * It links the library's own objects of membership/ and control/, and replaces all that they reach
 * the outside through (membership/membership.h lists it). A whole job then runs on one thread, in
 * simulated time, and every choice comes from one seed.
 *
 *     world.c      time, chance and the history
 *     network.c    TCP between hosts, with partitions and firewalls
 *     etcd.c       etcd, and the worker that talks to it
 *     process.c    a process: its clock, its liveness page and its launcher
 *     trainer.c    the program that it runs, with what lib/session does for that
 *     faults.c     what goes wrong
 *     plan.c       when it does, and how the job must recover
 *     promises.c   what must hold all the same */
#pragma once

#include "membership/membership.h"

#define HOSTS_MAX 5
#define SLOTS_MAX 16
#define PROCESSES_MAX 1024
#define ENDPOINT_PORT 29400

enum phase { CHANGING, PREPARING, JOINING, COMPUTING, REDUCING, LEAVING, FAILING };

/* What is wrong with a bad newcomer, if its host's firewall is not. */
enum defect { SOUND, BAD_SETTING, DIES_WHILE_JOINING, NEVER_READY };

struct process {
    int number; /* in the history */
    struct slot *slot;
    struct host *host;
    int pid;
    bool is_alive, is_paused;
    bool was_killed;  /* by a fault; it did not choose to exit */
    bool is_bad;      /* it came as a bad newcomer */
    bool may_be_lost; /* a fault has hit it, so that the others may rightly go on without it */
    bool has_run;     /* it was in a generation that ran, and so holds the job's state */
    bool saw_group;   /* run while it waited to join */
    bool wants_to_leave;
    enum defect defect;

    int64_t clock_lag,
        frozen_since; /* of a machine that was suspended; the second is NEVER unless it is */
    struct timer wake;
    struct list inbox; /* of struct task */

    enum phase phase;
    struct timer phase_timer;           /* on its loop */
    bool is_due;                        /* that has expired */
    uint64_t round;                     /* the steps that it has finished in this generation */
    uint64_t relays_sent, relays_taken; /* in this generation */

    struct settings settings;
    struct loop loop;
    struct roster roster;
    struct control control;
    struct membership membership;
    struct liveness_page *page;
    struct process *predecessor;
    int64_t lease;
};

/* A place for one rank under a launcher, which replaces the process when it ends. */
struct slot {
    struct host *host;
    struct process *process, *predecessor;
    enum defect defect;
    bool is_replaced;
    struct timer restart;
};

enum firewall { OPEN, DROPS, REJECTS };

struct host {
    int number;
    bool is_down, is_cut_from_etcd;
    bool is_deaf_to[HOSTS_MAX];        /* their packets do not arrive here */
    enum firewall firewall[HOSTS_MAX]; /* for their calls to any port but the endpoint's */
};

/* Something for a process to do as soon as it runs. */
struct task {
    struct list node;
    void (*run)(struct task *task);
};

struct world {
    uint64_t dice;
    int64_t now;
    struct timers timers;
    bool shows_history, shows_messages;
    enum { UNDER_WAY, PASSED, UNDECIDABLE, BROKEN } outcome;
    char finding[ERROR_TEXT_MAX];

    struct settings settings; /* what all ranks share */
    int host_count;           /* one more host is for bad newcomers */
    struct host hosts[HOSTS_MAX];
    bool has_launchers; /* otherwise a new process does not know whom it replaces */
    int slot_count, process_count;
    struct slot slots[SLOTS_MAX];
    struct process *processes[PROCESSES_MAX];
    struct process *running; /* whose code runs now */

    int faults_left, open_faults; /* that are yet to come, and that last now */
    enum firewall newcomers_firewall;
    bool is_inbound; /* that firewall stops calls to them, and not those from them */

    int64_t latency_max;  /* of a packet */
    int64_t prepare_max;  /* how long a sound rank may take to get ready in a new generation */
    int64_t resets_until; /* messages between hosts may reset their connections until then */
    bool has_only_resets; /* as the latest fault */
    bool etcd_hangs;
    int failures;            /* real ones, each of which may cost a restart */
    bool is_rough;           /* faults overlap, or hit so hard that any rank may be lost */
    int disturbances;        /* how many faults keep processes from each other now */
    int64_t disturbed_until; /* when the last of them ended */
    int64_t unfenced_until;  /* leases do not keep an old group from running before then */
    bool etcd_has_forgotten;
    bool has_rejected_calls; /* a firewall between members has */
};

extern struct world world;

#define for_each_living(each)                                                                      \
    for (struct process **each##_at = world.processes, *each; /* NOLINT: declares names */         \
         each##_at < world.processes + world.process_count && ((each) = *each##_at); each##_at++)  \
        if ((each)->is_alive)

/* ---- world.c ---- */

int64_t draw(int64_t bound); /* from 0 to just below it */
bool one_in(int64_t chances);
/* Up to that long, and mostly far shorter. */
int64_t draw_delay(int64_t longest);
void after(int64_t delay, struct timer *timer);
/* Zeroed memory that lasts until the run ends. */
void *world_allocate(size_t bytes);
/* A line of the history; the process may be NULL. */
void tell(const struct process *process, const char *format, ...) PRINTF_LIKE(2);
void fail_run(const char *format, ...) PRINTF_LIKE(1);
void world_run(uint64_t seed, bool shows_history, bool shows_messages);

/* ---- network.c ---- */

void network_start(void);
struct address host_address(const struct host *host, int port);
bool hosts_can_talk(const struct host *one, const struct host *other);
/* Forgets a host's sockets without a word to their peers. */
void network_drop_host(const struct host *host);
void network_reset_some_connection(void);

/* ---- etcd.c ---- */

void etcd_start(void);
void etcd_forget_all(void);
struct worker *worker_of(struct process *process);

/* ---- process.c ---- */

struct slot *slot_add(struct host *host, enum defect defect, bool is_replaced, int64_t delay);
void process_post(struct process *process, struct task *task);
void process_wake(struct process *process);
void process_pause(struct process *process, bool freezes_clock);
void process_continue(struct process *process);
void process_kill(struct process *process);
/* A process that exits by itself gives up its lease. */
void process_exit(struct process *process);
struct process *process_find(uint64_t member);

/* ---- trainer.c ---- */

void trainer_start(struct process *process);
/* Runs the program until it blocks. */
void trainer_run(struct process *process);

/* ---- faults.c ---- */

/* From now on, every run draws from the kinds of fault that have been chosen, if its job allows any
 * of them. An unknown name gives false, and the last error lists the names. */
bool faults_choose(const char *name);
/* Draws the kinds for this run. */
void faults_start(void);
void faults_inject(void);
void faults_note_message(void);

/* ---- plan.c ---- */

void plan_start(void);
void plan_note_step(void);
void plan_note_message(void);
/* After a fault has begun or ended. It does nothing while one lasts, or a rough run has more. */
void plan_await_recovery(void);

/* ---- promises.c ---- */

void promises_start(void);
/* After each event. */
void promises_check_process(struct process *process);
void promises_check_step(const Verbena__Generation *generation);
void promises_check_exit(const struct process *process, vb_status status);
/* The newest generation of the job that has run last, or NULL. */
const Verbena__Generation *promises_newest_generation(void);
bool promises_is_member(const struct process *process); /* of that generation */
/* With no fault left: whether the survivors are able to go on, and so must. */
bool promises_job_must_go_on(void);
