"""The ranks of an elastic job. Each is a fork, and writes its result to a file."""

import multiprocessing
import os
import pickle
import signal
import socket

FORKS = multiprocessing.get_context("fork")
SECONDS = 200
KILLED = "killed"


def die():
    os.kill(os.getpid(), signal.SIGKILL)


class Team:
    """Runs `member(origin)` on `size` first ranks, and on joiners that wait for `may_join`."""

    def __init__(self, folder):
        self.folder, self.may_join = folder, FORKS.Event()

    def run(self, member, size, least=None, most=None, joiners=0):
        with socket.socket() as reserved:
            reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            reserved.bind(("127.0.0.1", 0))
            settings = {
                "VERBENA_RDZV_ENDPOINT": f"127.0.0.1:{reserved.getsockname()[1]}",
                "VERBENA_MIN_REPLICAS": str(least or size),
                "VERBENA_MAX_REPLICAS": str(most or size),
                "VERBENA_NPROC_PER_NODE": "1",
                "VERBENA_MAX_RESTARTS": "1",
                # The job starts with all of the first ranks, and waits for no others.
                "VERBENA_LAST_CALL_MS": str(SECONDS * 1000 if least else 0),
                "VERBENA_JOIN_TIMEOUT_MS": str(SECONDS * 1000),
            }
            processes = [
                FORKS.Process(target=self._be, args=(member, origin, size, settings), daemon=True)
                for origin in range(size + joiners)
            ]
            for process in processes:
                process.start()
            for process in processes:
                process.join(SECONDS)
        assert {process.exitcode for process in processes} <= {0, -signal.SIGKILL}
        return [
            KILLED if process.exitcode else pickle.loads((self.folder / str(origin)).read_bytes())
            for origin, process in enumerate(processes)
        ]

    def _be(self, member, origin, size, settings):
        os.environ.update(settings)
        if origin < size:
            os.environ.update(RANK=str(origin), WORLD_SIZE=str(size))
        else:
            assert self.may_join.wait(SECONDS)
        (self.folder / str(origin)).write_bytes(pickle.dumps(member(origin)))
