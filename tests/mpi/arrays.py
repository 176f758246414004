"""mpi4py's collectives on NumPy arrays and on objects, against what NumPy computes alone."""

import importlib
from typing import Any

# Neither is installed where the types are checked.
MPI: Any = importlib.import_module("mpi4py.MPI")
np: Any = importlib.import_module("numpy")

comm = MPI.COMM_WORLD.Split(0, -MPI.COMM_WORLD.rank)
rank, size = comm.rank, comm.size


def of_rank(owner: int, count: int, dtype: str = "float64") -> Any:
    return ((np.arange(count) + owner) % 7).astype(dtype)


def check(actual: Any, expected: Any) -> None:
    np.testing.assert_array_equal(actual, expected)


for dtype in ["int8", "uint16", "int32", "int64", "float32", "float64", "complex128"]:
    for count in [1, 1000, 300_000]:
        total = of_rank(rank, count, dtype)
        comm.Allreduce(MPI.IN_PLACE, total)
        check(total, sum(of_rank(owner, count, dtype) for owner in range(size)))

everyone = np.stack([of_rank(owner, 100 * size) for owner in range(size)])
own = everyone[rank].copy()

largest = np.empty_like(own)
comm.Iallreduce(own, largest, MPI.MAX).Wait()
check(largest, everyone.max(axis=0))

gathered = np.empty_like(everyone)
comm.Allgather(own, gathered)
check(gathered, everyone)

swapped = np.empty_like(own)
comm.Alltoall(own, swapped)
check(swapped, everyone[:, 100 * rank : 100 * (rank + 1)].ravel())

share = np.empty(100)
comm.Reduce_scatter_block(own, share)
check(share, everyone.sum(axis=0)[100 * rank : 100 * (rank + 1)])

counts = [owner + 1 for owner in range(size)]
joined = np.empty(sum(counts))
comm.Gatherv(own[: rank + 1], (joined, counts) if rank == 0 else None)
if rank == 0:
    check(joined, np.concatenate([everyone[owner, : owner + 1] for owner in range(size)]))

# The root sends a column of its matrix, and the others receive it as a row.
column = MPI.DOUBLE.Create_vector(size, 1, 100 * size).Commit()
row = np.empty(size)
comm.Bcast((everyone, 1, column) if rank == 0 else row)
if rank != 0:
    check(row, everyone[:, 0])

check(comm.allgather({"rank": rank}), [{"rank": owner} for owner in range(size)])
check(comm.bcast("word" if rank == 1 else None, root=1), "word")
comm.Free()
