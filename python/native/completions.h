/* Where futures complete and tensors are released.
 *
 * Both may run Python code, so neither can happen in the library's callback, which holds up all
 * progress. Tasks run here one at a time, in the order in which operations ended, so hooks that
 * start collectives do so in the same order on every rank. But a hook may wait for another future.
 * So a spare thread stands by. It takes at once a task that a hook asked for. It takes any other
 * only when the running hooks are stuck without it: they have waited long for futures, and nothing
 * that they started is pending. */
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>

#include "interrupts.h"

namespace verbena
{

class Completions
{
  public:
    struct Task {
        std::function<void()> run; /* must not throw */
        bool out_of_turn;
    };

    static Completions &get()
    {
        return *instance;
    }

    /* At import, and in a forked child, which has none of the threads. */
    static void start_afresh()
    {
        instance = new Completions;
    }

    static bool in_hook()
    {
        return serving;
    }

    /* The task must be pushed later. */
    Task prepare(std::function<void()> run, bool out_of_turn = false)
    {
        std::lock_guard lock(mutex);
        if (!threads)
            add_thread();
        out_of_turn |= serving;
        expected_out_of_turn += out_of_turn;
        return {std::move(run), out_of_turn};
    }

    void push(Task task)
    {
        std::lock_guard lock(mutex);
        queue.push_back(std::move(task));
        wanted.notify_one();
    }

    /* A hook is about to wait for a future. That future's completion calls resume(). */
    void suspend()
    {
        std::lock_guard lock(mutex);
        suspended++;
        last_suspension = Clock::now();
        wanted.notify_all();
    }

    void resume()
    {
        std::lock_guard lock(mutex);
        suspended--;
    }

    void drain()
    {
        wait_in_slices([this](milliseconds slice) {
            std::unique_lock lock(mutex);
            return idle.wait_for(lock, slice, [this] { return !running && queue.empty(); });
        });
    }

  private:
    /* A hook may also wait for a future of another backend, which needs no task here. */
    static constexpr milliseconds patience{500};

    void add_thread()
    {
        std::thread(&Completions::serve, this).detach();
        threads++;
    }

    std::function<void()> take(std::unique_lock<std::mutex> &lock)
    {
        for (;;) {
            bool all_wait = suspended == running && !expected_out_of_turn;
            bool in_turn = !running || (all_wait && Clock::now() >= last_suspension + patience);
            for (auto task = queue.begin(); task != queue.end(); ++task) {
                if (in_turn || task->out_of_turn) {
                    expected_out_of_turn -= task->out_of_turn;
                    std::function<void()> run = std::move(task->run);
                    queue.erase(task);
                    return run;
                }
            }
            if (queue.empty() || !all_wait)
                wanted.wait(lock);
            else
                wanted.wait_until(lock, last_suspension + patience);
        }
    }

    void serve()
    {
        pthread_setname_np(pthread_self(), "vb-futures");
        serving = true;
        std::unique_lock lock(mutex);
        for (;;) {
            std::function<void()> run = take(lock);
            if (++running == threads)
                add_thread();
            else if (!queue.empty())
                wanted.notify_one();
            lock.unlock();
            run();
            run = nullptr; /* which may take the GIL */
            lock.lock();
            running--;
            idle.notify_all();
        }
    }

    static inline Completions *instance; /* never freed: its threads live as long as the process */
    static inline thread_local bool serving;

    std::mutex mutex;
    std::condition_variable wanted, idle;
    std::deque<Task> queue;
    Clock::time_point last_suspension;
    int threads = 0, running = 0, suspended = 0, expected_out_of_turn = 0;
};

} // namespace verbena
