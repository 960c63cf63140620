// Spreads a batch over the cores that are free. Helpers live for one batch, so a forked child misses none.

#include "kernel.h"

#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum {
    MAX_THREADS = 16,               // More do not widen the memory bus.
    MIN_BYTES_PER_THREAD = 1 << 20, // Less is copied before a new thread runs.
    BYTES_BETWEEN_LOOKS = 8 << 20,  // A thread looks at the load about once a millisecond.
};

struct batch {
    bool (*work)(void *context, size_t index);
    void *context;
    size_t count;
    size_t item_bytes;
    atomic_size_t next;

    pthread_mutex_t mutex; // For the fields below.
    pthread_cond_t is_idle;
    size_t first_failure;
    int num_threads; // With the caller's. The last one frees the batch.
    int num_working; // The caller does not wait for a helper that has yet to get a core.
};

static atomic_int fixed_threads;
static atomic_int quota_cores = MAX_THREADS;
static pthread_rwlock_t fork_lock = PTHREAD_RWLOCK_INITIALIZER;

void use_threads(int count) { fixed_threads = count; }

void use_quota(int num_cores) { quota_cores = num_cores; }

void pause_work(void) { pthread_rwlock_wrlock(&fork_lock); }

void resume_work(bool is_child) {
    if (!is_child) {
        pthread_rwlock_unlock(&fork_lock);
        return;
    }
    // By default readers go first, and a fork would wait until no batch runs at all.
    pthread_rwlockattr_t attributes;
    pthread_rwlockattr_init(&attributes);
#ifdef __GLIBC__
    pthread_rwlockattr_setkind_np(&attributes, PTHREAD_RWLOCK_PREFER_WRITER_NONRECURSIVE_NP);
#endif
    pthread_rwlock_init(&fork_lock, &attributes);
    pthread_rwlockattr_destroy(&attributes);
}

// Return the host's cores less the threads that want one right now. It is negative on an overloaded host.
static long idle_cores(void) {
    static atomic_long num_cores;
    if (!num_cores)
        num_cores = sysconf(_SC_NPROCESSORS_ONLN);
    char text[128] = {0};
    long num_running = 1;
    int fd = open("/proc/loadavg", O_RDONLY | O_CLOEXEC);
    if (fd >= 0) {
        if (read(fd, text, sizeof text - 1) > 0)
            sscanf(text, "%*s %*s %*s %ld", &num_running);
        close(fd);
    }
    return num_cores - num_running;
}

static long allowed_cores(void) {
    cpu_set_t cores;
    int num_cores = sched_getaffinity(0, sizeof cores, &cores) ? MAX_THREADS : CPU_COUNT(&cores);
    return (long)smaller(num_cores, quota_cores);
}

// Do some items, and return whether more are left.
static bool work_a_while(struct batch *batch) {
    for (size_t num_bytes = 0; num_bytes < BYTES_BETWEEN_LOOKS; num_bytes += batch->item_bytes) {
        size_t index = batch->next++;
        if (index >= batch->count)
            return false;
        pthread_rwlock_rdlock(&fork_lock);
        bool is_done = batch->work(batch->context, index);
        pthread_rwlock_unlock(&fork_lock);
        if (!is_done) {
            batch->next = batch->count; // Every earlier item has been started, and will be finished.
            pthread_mutex_lock(&batch->mutex);
            batch->first_failure = smaller(batch->first_failure, index);
            pthread_mutex_unlock(&batch->mutex);
        }
    }
    return batch->next < batch->count;
}

static void unlock_and_leave(struct batch *batch) {
    bool is_last = --batch->num_threads == 0;
    pthread_mutex_unlock(&batch->mutex);
    if (is_last) {
        pthread_cond_destroy(&batch->is_idle);
        pthread_mutex_destroy(&batch->mutex);
        free(batch);
    }
}

static void *help(void *argument) {
    struct batch *batch = argument;
    pthread_mutex_lock(&batch->mutex);
    batch->num_working++;
    pthread_mutex_unlock(&batch->mutex);
    while (work_a_while(batch) && (fixed_threads || idle_cores() >= 0))
        continue;
    pthread_mutex_lock(&batch->mutex);
    if (--batch->num_working == 0)
        pthread_cond_signal(&batch->is_idle);
    unlock_and_leave(batch);
    return NULL;
}

// Return how many more threads the rest of a batch should have.
static long missing_threads(struct batch *batch) {
    size_t num_items = batch->count - smaller(batch->next, batch->count);
    pthread_mutex_lock(&batch->mutex);
    long num_threads = batch->num_threads;
    pthread_mutex_unlock(&batch->mutex);
    if (fixed_threads)
        return (long)smaller(num_items, fixed_threads) - num_threads;
    long useful = smaller(smaller(num_items, MAX_THREADS), num_items * batch->item_bytes / MIN_BYTES_PER_THREAD);
    if (useful <= num_threads)
        return 0;
    long missing = (long)smaller(useful, allowed_cores()) - num_threads;
    long idle = missing > 0 ? idle_cores() : 0;
    return idle < missing ? idle : missing;
}

static void add_helpers(struct batch *batch, long count) {
    if (count <= 0)
        return;
    // Helpers inherit a mask that leaves signals to Python's threads, but for the faults that it may want to report.
    sigset_t blocked, usual;
    sigfillset(&blocked);
    sigdelset(&blocked, SIGSEGV);
    sigdelset(&blocked, SIGBUS);
    pthread_sigmask(SIG_SETMASK, &blocked, &usual);
    for (pthread_t thread; count > 0; count--) {
        pthread_mutex_lock(&batch->mutex);
        batch->num_threads++;
        pthread_mutex_unlock(&batch->mutex);
        if (pthread_create(&thread, NULL, help, batch)) {
            pthread_mutex_lock(&batch->mutex);
            batch->num_threads--;
            pthread_mutex_unlock(&batch->mutex);
            break;
        }
        pthread_detach(thread);
    }
    pthread_sigmask(SIG_SETMASK, &usual, NULL);
}

size_t for_each(bool (*work)(void *context, size_t index), void *context, size_t count, size_t total_bytes) {
    struct batch *batch = count ? malloc(sizeof *batch) : NULL;
    if (!batch)
        return 0;
    *batch = (struct batch){
        .work = work,
        .context = context,
        .count = count,
        .item_bytes = total_bytes / count + 1,
        .mutex = PTHREAD_MUTEX_INITIALIZER,
        .is_idle = PTHREAD_COND_INITIALIZER,
        .first_failure = count,
        .num_threads = 1,
    };
    do
        add_helpers(batch, missing_threads(batch));
    while (work_a_while(batch));

    pthread_mutex_lock(&batch->mutex);
    while (batch->num_working)
        pthread_cond_wait(&batch->is_idle, &batch->mutex);
    size_t num_done = batch->first_failure;
    unlock_and_leave(batch);
    return num_done;
}
