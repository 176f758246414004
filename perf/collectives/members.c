#include "perf/collectives/members.h"

#include <stdlib.h>

#include "base/error.h"
#include "base/heap.h"
#include "base/names.h"
#include "tools/cuda/application.h"

/* What only the member itself knows. */
struct share {
    int32_t transports, gpu, group;
};

static vb_status fill(vb_comm *comm, int group, struct member *members, struct share *shares)
{
    struct share *mine = &shares[vb_rank(comm)];
    mine->gpu = cuda_gpu_of_rank();
    mine->group = group;
    for (int rank = 0; rank < vb_size(comm); rank++) {
        vb_member member = {.size = sizeof member};
        TRY(vb_get_member(comm, rank, &member));
        members[rank] = (struct member){member.host, member.pid};
        int kind = name_find(transport_names, member.transport);
        if (kind >= 0)
            mine->transports |= 1 << kind;
    }
    TRY(vb_allgather(comm, mine, shares, sizeof *mine, VB_U8, NULL, NULL));
    for (int rank = 0; rank < vb_size(comm); rank++) {
        members[rank].transports = shares[rank].transports;
        members[rank].gpu = shares[rank].gpu;
        members[rank].group = shares[rank].group;
    }
    return VB_OK;
}

vb_status members_gather(vb_comm *comm, int group, struct member **gathered)
{
    struct member *members = heap_calloc(vb_size(comm), sizeof *members);
    struct share *shares = heap_calloc(vb_size(comm), sizeof *shares);
    vb_status status = members && shares ? fill(comm, group, members, shares) : VB_ERR_NOMEM;
    free(shares);
    if (status == VB_OK)
        *gathered = members;
    else
        free(members);
    return status;
}
