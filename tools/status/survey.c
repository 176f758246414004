#include "tools/status/survey.h"

#include <stdlib.h>

#include "base/heap.h"
#include "base/message.h"

struct contact *survey_add(struct survey *survey, uint64_t id, struct access *access)
{
    struct contact *contact = heap_calloc(1, sizeof *contact);
    if (!contact) {
        survey->incomplete = true;
        return NULL;
    }
    contact->survey = survey;
    contact->id = id;
    contact->access = access;
    list_append(&survey->contacts, &contact->node);
    return contact;
}

struct contact *survey_lookup(const struct survey *survey, uint64_t id)
{
    list_for_each (contact, &survey->contacts, struct contact, node)
        if (contact->id == id)
            return contact;
    return NULL;
}

void survey_clear(struct survey *survey)
{
    list_for_each (contact, &survey->contacts, struct contact, node) {
        message_free(&contact->report);
        if (contact->local)
            free(contact->access);
        free(contact);
    }
    list_init(&survey->contacts);
}
