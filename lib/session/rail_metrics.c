#include "session/rail_metrics.h"

#include "engine/engine.h"

int rail_metrics_update(const struct routes *routes)
{
    struct engine *engine = routes->engine;
    struct recorder *recorder = engine->recording.recorder;
    int count = 0;
    for (vb_rail rail; count < STATS_RAILS_MAX && routes_describe_rail(routes, count, &rail);
         count++) {
        struct rail_metrics *shown = &engine->meter.page->rails[count];
        shown->state = rail.state;
        shown->sent_bytes = rail.sent_bytes;
        shown->failures = rail.failures;
        if (!shown->name[0])
            text_copy(shown->name, sizeof shown->name, rail.name);
        if (recorder_is_active(recorder))
            recorder_add_rail(recorder, count, shown);
    }
    return count;
}
