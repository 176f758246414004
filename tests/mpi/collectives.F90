! Every carried collective and every wait, from Fortran. Each rank prints its results to
! FOLDER/RANK, which tests/mpi/check compares with and without the layer.
!
! BINDING is 77 for mpif.h, 90 for `use mpi`, and 2008 for `use mpi_f08`.
#if BINDING == 2008
#define HANDLE(kind) type(kind)
#define SOURCE_OF(status) status%MPI_SOURCE
#define NTH(statuses, n) statuses(n)%MPI_SOURCE
#else
#define HANDLE(kind) integer
#define SOURCE_OF(status) status(MPI_SOURCE)
#define NTH(statuses, n) statuses(MPI_SOURCE, n)
#endif
program collectives
    use, intrinsic :: iso_c_binding
#if BINDING == 2008
    use mpi_f08
#elif BINDING == 90
    use mpi
#endif
    implicit none
#if BINDING == 77
    include 'mpif.h'
#endif
#if BINDING == 2008
    type(MPI_Status) :: status, statuses(40)
    type(c_ptr) :: address
#else
    integer :: status(MPI_STATUS_SIZE), statuses(MPI_STATUS_SIZE, 40)
    integer(MPI_ADDRESS_KIND) :: address
#endif
    HANDLE(MPI_Comm) :: comm, grid
    HANDLE(MPI_Datatype) :: absolute
    HANDLE(MPI_Request) :: requests(40)
    integer, parameter :: n = 4, file = 10
    integer :: error, rank, ranks, i, way
    integer, allocatable, volatile :: sent(:), received(:), counts(:), places(:), fours(:), starts(:)
    character(4096) :: folder, path

    call MPI_Init(error)
    call MPI_Comm_rank(MPI_COMM_WORLD, rank, error)
    call get_command_argument(1, folder)
    write (path, '(a, "/", i0)') trim(folder), rank
    open (file, file=path)

    call MPI_Comm_split(MPI_COMM_WORLD, 0, -rank, grid, error)
    call MPI_Comm_size(grid, ranks, error)
    call MPI_Cart_create(grid, 1, [ranks], [.true.], .false., comm, error)
    call MPI_Comm_rank(comm, rank, error)
    allocate (sent(n*ranks), received(n*ranks))
    counts = [(1 + mod(i, n), i=1, ranks)]
    places = [(n*(ranks - i), i=1, ranks)]
    fours = [(n, i=1, ranks)]
    starts = [(n*(i - 1), i=1, ranks)]
    call refill()

    call blocking()
    call nonblocking()
    call special_addresses()
    call numbers()
    do way = 1, 9
        call waiting(way)
    end do
#if BINDING == 2008
    call MPI_Barrier(comm)
#endif
    call MPI_Comm_free(comm, error)
    close (file)
    call MPI_Finalize(error)

contains

    subroutine refill()
        sent = [(100*rank + i, i=1, n*ranks)]
        received = -sent
    end subroutine

    subroutine show(name)
        character(*) :: name
        write (file, *) name, error, sent, received
        call refill()
    end subroutine

    subroutine await(name)
        character(*) :: name
        call MPI_Wait(requests(1), MPI_STATUS_IGNORE, error)
        write (file, *) requests(1) == MPI_REQUEST_NULL
        call show(name)
    end subroutine

    subroutine blocking()
        call MPI_Barrier(comm, error)
        call MPI_Bcast(received, n, MPI_INTEGER, 1, comm, error)
        call show('bcast')
        call MPI_Reduce(sent, received, n, MPI_INTEGER, MPI_MAX, 1, comm, error)
        call show('reduce')
        call MPI_Allreduce(sent, received, n, MPI_INTEGER, MPI_SUM, comm, error)
        call show('allreduce')
        call MPI_Reduce_scatter_block(sent, received, n, MPI_INTEGER, MPI_SUM, comm, error)
        call show('reduce_scatter_block')
        call MPI_Reduce_scatter(sent, received, counts, MPI_INTEGER, MPI_BXOR, comm, error)
        call show('reduce_scatter')
        call MPI_Gather(sent, n, MPI_INTEGER, received, n, MPI_INTEGER, 1, comm, error)
        call show('gather')
        call MPI_Scatter(sent, n, MPI_INTEGER, received, n, MPI_INTEGER, 1, comm, error)
        call show('scatter')
        call MPI_Allgather(sent, n, MPI_INTEGER, received, n, MPI_INTEGER, comm, error)
        call show('allgather')
        call MPI_Alltoall(sent, n, MPI_INTEGER, received, n, MPI_INTEGER, comm, error)
        call show('alltoall')
        call MPI_Allgatherv(sent, counts(rank + 1), MPI_INTEGER, received, counts, places, &
                            MPI_INTEGER, comm, error)
        call show('allgatherv')
        call MPI_Gatherv(sent, counts(rank + 1), MPI_INTEGER, received, counts, places, &
                         MPI_INTEGER, 1, comm, error)
        call show('gatherv')
        call MPI_Scatterv(sent, counts, places, MPI_INTEGER, received, counts(rank + 1), &
                          MPI_INTEGER, 1, comm, error)
        call show('scatterv')
        call MPI_Alltoallv(sent, fours, places, MPI_INTEGER, received, fours, starts, MPI_INTEGER, &
                           comm, error)
        call show('alltoallv')
    end subroutine

    subroutine nonblocking()
        call MPI_Ibarrier(comm, requests(1), error)
        call await('ibarrier')
        call MPI_Ibcast(received, n, MPI_INTEGER, 1, comm, requests(1), error)
        call await('ibcast')
        call MPI_Ireduce(sent, received, n, MPI_INTEGER, MPI_MIN, 1, comm, requests(1), error)
        call await('ireduce')
        call MPI_Ireduce_scatter_block(sent, received, n, MPI_INTEGER, MPI_SUM, comm, requests(1), &
                                       error)
        call await('ireduce_scatter_block')
        call MPI_Ireduce_scatter(sent, received, counts, MPI_INTEGER, MPI_SUM, comm, requests(1), &
                                 error)
        call await('ireduce_scatter')
        call MPI_Igather(sent, n, MPI_INTEGER, received, n, MPI_INTEGER, 1, comm, requests(1), error)
        call await('igather')
        call MPI_Iscatter(sent, n, MPI_INTEGER, received, n, MPI_INTEGER, 1, comm, requests(1), error)
        call await('iscatter')
        call MPI_Iallgather(sent, n, MPI_INTEGER, received, n, MPI_INTEGER, comm, requests(1), error)
        call await('iallgather')
        call MPI_Ialltoall(sent, n, MPI_INTEGER, received, n, MPI_INTEGER, comm, requests(1), error)
        call await('ialltoall')
        call MPI_Iallgatherv(sent, counts(rank + 1), MPI_INTEGER, received, counts, places, &
                             MPI_INTEGER, comm, requests(1), error)
        call await('iallgatherv')
        call MPI_Igatherv(sent, counts(rank + 1), MPI_INTEGER, received, counts, places, &
                          MPI_INTEGER, 1, comm, requests(1), error)
        call await('igatherv')
        call MPI_Iscatterv(sent, counts, places, MPI_INTEGER, received, counts(rank + 1), &
                           MPI_INTEGER, 1, comm, requests(1), error)
        call await('iscatterv')
        call MPI_Ialltoallv(sent, fours, places, MPI_INTEGER, received, fours, starts, MPI_INTEGER, &
                            comm, requests(1), error)
        call await('ialltoallv')
    end subroutine

    subroutine special_addresses()
        integer(MPI_ADDRESS_KIND) :: place(1), bytes
        integer, pointer :: pooled(:)
        call MPI_Allreduce(MPI_IN_PLACE, received, n, MPI_INTEGER, MPI_SUM, comm, error)
        call show('in place')
        call MPI_Allgather(MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, received, n, MPI_INTEGER, comm, error)
        call show('in place')

        call MPI_Get_address(received, place(1), error)
        call MPI_Type_create_hindexed(1, [n], place, MPI_INTEGER, absolute, error)
        call MPI_Type_commit(absolute, error)
        call MPI_Bcast(MPI_BOTTOM, 1, absolute, 0, comm, error)
        call MPI_Type_free(absolute, error)
        call show('bottom')

        bytes = 4*n
        call MPI_Alloc_mem(bytes, MPI_INFO_NULL, address, error)
        call c_f_pointer(transfer(address, c_null_ptr), pooled, [n])
        call MPI_Allreduce(sent, pooled, n, MPI_INTEGER, MPI_SUM, comm, error)
        write (file, *) pooled
        call MPI_Free_mem(pooled, error)
    end subroutine

    subroutine numbers()
        real :: single(1)
        double precision :: twice(1)
        complex :: pair(1)
        logical :: truth(2)
        single = rank + 0.5
        twice = rank - 0.25d0
        pair = cmplx(rank, 2)
        truth = [rank == 0, .true.]
        call MPI_Allreduce(MPI_IN_PLACE, single, 1, MPI_REAL, MPI_SUM, comm, error)
        call MPI_Allreduce(MPI_IN_PLACE, twice, 1, MPI_DOUBLE_PRECISION, MPI_MIN, comm, error)
        call MPI_Allreduce(MPI_IN_PLACE, pair, 1, MPI_COMPLEX, MPI_SUM, comm, error)
        call MPI_Allreduce(MPI_IN_PLACE, truth, 2, MPI_LOGICAL, MPI_LAND, comm, error)
        write (file, *) single, twice, pair, truth
    end subroutine

    ! A collective, a receive and a send, in more entries than the layer converts on its stack.
    subroutine waiting(way)
        integer :: way, index, done, indices(40), source, k
        integer, volatile :: message(1)
        logical :: flag
        requests = MPI_REQUEST_NULL
        source = -1
        call MPI_Iallreduce(sent, received, n, MPI_INTEGER, MPI_SUM, comm, requests(1), error)
        call MPI_Irecv(message, 1, MPI_INTEGER, MPI_ANY_SOURCE, way, comm, requests(2), error)
        call MPI_Isend(counts, 1, MPI_INTEGER, mod(rank + 1, ranks), way, comm, requests(40), error)
        do while (requests(1) /= MPI_REQUEST_NULL .or. requests(2) /= MPI_REQUEST_NULL)
            index = merge(1, 2, requests(1) /= MPI_REQUEST_NULL)
            flag = .true.
            done = 0
            select case (way)
            case (1)
                call MPI_Wait(requests(index), status, error)
            case (2)
                call MPI_Test(requests(index), flag, status, error)
            case (3)
                call MPI_Request_get_status(requests(index), flag, status, error)
                if (flag) call MPI_Wait(requests(index), MPI_STATUS_IGNORE, error)
            case (4)
                call MPI_Waitany(40, requests, index, status, error)
            case (5)
                call MPI_Testany(40, requests, index, flag, status, error)
            case (6)
                call MPI_Waitsome(40, requests, done, indices, statuses, error)
            case (7)
                call MPI_Testsome(40, requests, done, indices, statuses, error)
            case (8)
                call MPI_Waitall(40, requests, statuses, error)
            case (9)
                call MPI_Testall(40, requests, flag, statuses, error)
            end select
            if (way <= 5 .and. flag .and. index == 2) source = SOURCE_OF(status)
            if (way >= 8 .and. flag) source = NTH(statuses, 2)
            do k = 1, done
                if (indices(k) == 2) source = NTH(statuses, k)
            end do
        end do
        call MPI_Waitall(40, requests, MPI_STATUSES_IGNORE, error)
        write (file, *) way, source, message
        call show('waiting')
    end subroutine
end program
