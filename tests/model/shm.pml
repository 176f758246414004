/* The flags and the sleep of lib/transport/shm, on a machine with store buffers.
 *
 * A sender sends a few messages from one buffer with no copy, through a FIFO of one slot. It may
 * give up while it waits; it then halts, and its caller overwrites the buffer. Both ends sleep when
 * they find nothing. The change log of a link with many channels is not modelled.
 *
 * A lost wake-up shows as an invalid end state, and a stale read that is accepted as a failed
 * assertion. $WITHOUT, the number of an ordering below or 0, has the verifier leave that one out.
 *
 * A store waits in its rank's buffer. Stores to different words leave it in any order, except that
 * a release waits for all before it. A fence empties the buffer; a system call does not. Loads keep
 * their order, since the code has an acquire or a fence between any two that matter; where one is
 * removed, the later load may be made early. */

#define ARM_FENCE 1     /* shm_arm */
#define FLUSH_FENCE 2   /* shm_flush */
#define HALT_FENCE 3    /* shm_halt */
#define RELEASE_FENCE 4 /* shm_reads_are_void */
#define SLOT_RELEASE 5  /* try_send */
#define SLOT_ACQUIRE 6  /* try_receive */
#define NEW_EPOCH 7     /* shm_arm: a new number for each sleep */
#define HAS(ordering) (without != ordering)
byte without;

#define MESSAGES 3
#define SENDER 0
#define RECEIVER 1
#define JUNK 99

/* The shared words. */
#define SLEEP_EPOCH(rank) (rank)
#define HALTED 2
#define SEQUENCE 3
#define CONSUMED 4
#define PAYLOAD 5
byte memory[6];

bool eventfd[2];
bool failure_told; /* by the control connection, which also wakes the engine */

/* ---- The machine ---- */

#define DEPTH 4
typedef store_buffer { byte count; byte word[DEPTH]; byte value[DEPTH]; bool releases[DEPTH] }
store_buffer buffers[2];

/* A rank never loads a word that it stores, so loads need not look into its buffer. */
inline store(rank, to, new, is_release) {
    d_step {
        buffers[rank].count < DEPTH;
        buffers[rank].word[buffers[rank].count] = to;
        buffers[rank].value[buffers[rank].count] = new;
        buffers[rank].releases[buffers[rank].count] = is_release;
        buffers[rank].count++
    }
}

inline fence(rank, ordering) {
    !HAS(ordering) || buffers[rank].count == 0
}

#define PASSES(entry, older) (entry <= older || buffers[rank].word[older] != buffers[rank].word[entry])
#define MAY_LEAVE(entry) (entry < buffers[rank].count && \
    (entry == 0 || !buffers[rank].releases[entry]) && \
    PASSES(entry, 0) && PASSES(entry, 1) && PASSES(entry, 2))

inline leave(entry) {
    d_step {
        MAY_LEAVE(entry);
        memory[buffers[rank].word[entry]] = buffers[rank].value[entry];
        for (i : entry .. DEPTH - 1) {
            buffers[rank].word[i] = (i + 1 < DEPTH -> buffers[rank].word[i + 1] : 0);
            buffers[rank].value[i] = (i + 1 < DEPTH -> buffers[rank].value[i + 1] : 0);
            buffers[rank].releases[i] = (i + 1 < DEPTH -> buffers[rank].releases[i + 1] : 0)
        }
        buffers[rank].count--;
        i = 0
    }
}

proctype drain(bit rank) {
    byte i;
end:
    do
    :: leave(0)
    :: leave(1)
    :: leave(2)
    :: leave(3)
    od
}

/* ---- The protocol ---- */

/* shm_flush and wake_if_asleep */
inline flush(rank) {
    fence(rank, FLUSH_FENCE);
    epoch = memory[SLEEP_EPOCH(1 - rank)];
    if
    :: epoch && epoch != woken_epoch -> woken_epoch = epoch; eventfd[1 - rank] = true
    :: else
    fi;
    epoch = 0
}

/* sleep_until_woken in lib/engine/progress.c, with shm_arm */
inline sleep_until(rank, news) {
    last_epoch = (HAS(NEW_EPOCH) -> last_epoch + 1 : 1);
    store(rank, SLEEP_EPOCH(rank), last_epoch, false);
    fence(rank, ARM_FENCE);
    if
    :: news
    :: else -> atomic { eventfd[rank] || failure_told; eventfd[rank] = false }
    fi;
    store(rank, SLEEP_EPOCH(rank), 0, false);
    fence(rank, ARM_FENCE)
}

proctype sender() {
    byte number, last_epoch, epoch, woken_epoch;
    for (number : 1 .. MESSAGES) {
        store(SENDER, PAYLOAD, number, false);
        store(SENDER, SEQUENCE, number, HAS(SLOT_RELEASE));
        flush(SENDER);
        do
        :: true -> goto give_up
        :: true ->
            if
            :: memory[CONSUMED] == number -> break
            :: else -> sleep_until(SENDER, memory[CONSUMED] == number)
            fi
        od
    }
    goto done;
give_up:
    failure_told = true;
    store(SENDER, HALTED, true, true);
    fence(SENDER, HALT_FENCE);
    store(SENDER, PAYLOAD, JUNK, false);
done:
}

proctype receiver() {
    byte number, last_epoch, epoch, woken_epoch, payload;
    bool halted;
    for (number : 1 .. MESSAGES) {
        do
        :: payload = (HAS(SLOT_ACQUIRE) -> 0 : memory[PAYLOAD]);
            if
            :: memory[SEQUENCE] == number -> break
            :: else ->
                if
                :: failure_told -> goto done
                :: else -> sleep_until(RECEIVER, memory[SEQUENCE] == number)
                fi
            fi
        od;
        halted = (HAS(RELEASE_FENCE) -> false : memory[HALTED]);
        payload = (HAS(SLOT_ACQUIRE) -> memory[PAYLOAD] : payload);
        halted = (HAS(RELEASE_FENCE) -> memory[HALTED] : halted);
        if
        :: halted -> goto done
        :: else -> assert(payload == number)
        fi;
        store(RECEIVER, CONSUMED, number, true);
        flush(RECEIVER)
    }
done:
}

init {
    c_code { now.without = atoi(getenv("WITHOUT")); };
    atomic { run drain(SENDER); run drain(RECEIVER); run sender(); run receiver() }
}
