#include "tools/status/census.h"

#include <stdlib.h>

#include "base/heap.h"
#include "base/message.h"

struct contact *census_add(struct census *census, uint64_t id, struct access *access)
{
    struct contact *contact = heap_calloc(1, sizeof *contact);
    if (!contact) {
        census->incomplete = true;
        return NULL;
    }
    contact->census = census;
    contact->id = id;
    contact->access = access;
    list_append(&census->contacts, &contact->node);
    return contact;
}

struct contact *census_lookup(const struct census *census, uint64_t id)
{
    list_for_each (contact, &census->contacts, struct contact, node)
        if (contact->id == id)
            return contact;
    return NULL;
}

void census_clear(struct census *census)
{
    list_for_each (contact, &census->contacts, struct contact, node) {
        message_free(&contact->report);
        if (contact->local)
            free(contact->access);
        free(contact);
    }
    list_init(&census->contacts);
}
