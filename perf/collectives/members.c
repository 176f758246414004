#include "perf/collectives/members.h"

#include <stdlib.h>

#include "base/error.h"
#include "base/heap.h"
#include "base/names.h"

static vb_status fill(vb_comm *comm, struct member *members, uint8_t *transports)
{
    uint8_t *mine = &transports[vb_rank(comm)];
    for (int rank = 0; rank < vb_size(comm); rank++) {
        vb_member member = {.size = sizeof member};
        TRY(vb_get_member(comm, rank, &member));
        members[rank] = (struct member){member.host, member.pid};
        int kind = name_find(transport_names, member.transport);
        if (kind >= 0)
            *mine |= 1 << kind;
    }
    TRY(vb_allgather(comm, mine, transports, 1, VB_U8, NULL, NULL));
    for (int rank = 0; rank < vb_size(comm); rank++)
        members[rank].transports = transports[rank];
    return VB_OK;
}

vb_status members_gather(vb_comm *comm, struct member **gathered)
{
    struct member *members = heap_calloc(vb_size(comm), sizeof *members);
    uint8_t *transports = heap_calloc(vb_size(comm), 1);
    vb_status status = members && transports ? fill(comm, members, transports) : VB_ERR_NOMEM;
    free(transports);
    if (status == VB_OK)
        *gathered = members;
    else
        free(members);
    return status;
}
