/* Draws a dump: a legend, a bar for each region, and the recent use. Whatever is narrower than a
 * few pixels is drawn together with its neighbours, so the picture's size is bounded. */
#include "tools/mem/svg.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "base/text.h"

enum {
    MARGIN = 20,
    WIDTH = 1000, /* between the margins */
    HEADING_HEIGHT = 72,
    LINE_HEIGHT = 20,
    LEGEND_COLUMNS = 3,
    SWATCH = 12,
    BAR_HEIGHT = 32,
    REGION_HEIGHT = BAR_HEIGHT + 30,
    PLOT_HEIGHT = 90,
    CHUNK_WIDTH_MIN = 3,
    NAMED_WIDTH_MIN = 48,
    REGIONS_DRAWN = 100,
};

/* Light enough for dark text. */
static const char *const holder_colours[] = {"#6aa7dd", "#f2a64e", "#6fc08a", "#d98ac0",
                                             "#e3d257", "#66cccb", "#a99ae3", "#c4a184"};
#define OTHER_COLOUR "#9aa5b1"
#define HELD_COLOUR "#e5605a"
#define FREE_COLOUR "#eef0f2"

static void print_escaped(const char *text)
{
    for (; *text; text++)
        if (strchr("<>&\"'", *text))
            printf("&#%d;", *text);
        else
            putchar(*text);
}

static void print_rect(double x, double y, double width, double height, const char *colour)
{
    printf("<rect x='%.2f' y='%.2f' width='%.2f' height='%.2f' fill='%s'/>", x, y, width, height,
           colour);
}

/* An inner svg element cuts off what does not fit. */
static void print_clipped(double x, int y, double width, const char *name)
{
    printf("<svg x='%.2f' y='%d' width='%.2f' height='%d'><text y='14'>", x, y, width, LINE_HEIGHT);
    print_escaped(name);
    printf("</text></svg>");
}

static size_t coloured_holders(const struct mem_dump *dump)
{
    return MIN(dump->holder_count, COUNT_OF(holder_colours));
}

static const char *colour_of(const struct mem_dump *dump, const Tensorflow__MemChunk *chunk)
{
    if (!chunk->in_use)
        return mem_is_held(chunk) ? HELD_COLOUR : FREE_COLOUR;
    for (size_t i = 0; i < coloured_holders(dump); i++)
        if (strcmp(dump->holders[i].name, chunk->op_name) == 0)
            return holder_colours[i];
    return OTHER_COLOUR;
}

/* ---- The heading ---- */

static void print_heading(const struct mem_dump *dump)
{
    printf("<text x='%d' y='32' font-size='18' font-weight='bold'>", MARGIN);
    print_escaped(mem_shown_name(dump->message->allocator_name));
    if (dump->origin.is_known) {
        printf(": ");
        print_escaped(mem_describe_owner(&dump->origin).text);
    }
    printf("</text>\n<text x='%d' y='54'>%s of %s in use, at the peak %s. Fragmentation %.1f%%: "
           "the largest free chunk has %s.</text>\n",
           MARGIN, text_bytes(dump->used.bytes).text,
           text_bytes(dump->used.bytes + dump->free.bytes).text,
           text_bytes(dump->message->stats->peak_bytes_in_use).text, 100 * dump->fragmentation,
           text_bytes(dump->largest_free).text);
}

struct legend {
    struct key {
        const char *name, *colour;
        size_t bytes;
        bool is_pale;
    } keys[COUNT_OF(holder_colours) + 4];
    int count;
};

static struct legend make_legend(const struct mem_dump *dump)
{
    struct legend legend = {0};
    size_t others = dump->used.bytes;
    for (size_t i = 0; i < coloured_holders(dump); i++) {
        const struct mem_holder *holder = &dump->holders[i];
        legend.keys[legend.count++] =
            (struct key){mem_shown_name(holder->name), holder_colours[i], holder->used.bytes};
        others -= holder->used.bytes;
    }
    if (others)
        legend.keys[legend.count++] = (struct key){"(other holders)", OTHER_COLOUR, others};
    if (dump->used.bytes > dump->requested_bytes)
        legend.keys[legend.count++] =
            (struct key){"(pale: padding beyond the request)", holder_colours[0],
                         dump->used.bytes - dump->requested_bytes, true};
    if (dump->held.bytes)
        legend.keys[legend.count++] =
            (struct key){"(held for pending Work)", HELD_COLOUR, dump->held.bytes};
    legend.keys[legend.count++] =
        (struct key){"(free)", FREE_COLOUR, dump->free.bytes - dump->held.bytes};
    return legend;
}

static void print_pale(double x, int y, double width, int height)
{
    printf("<path d='M%.2f %dh%.2fv%dH%.2fz' fill='white' opacity='.5'/>", x, y, width, height, x);
}

static void print_legend(const struct legend *legend)
{
    const int column_width = WIDTH / LEGEND_COLUMNS, name_offset = 92;
    for (int i = 0; i < legend->count; i++) {
        const struct key *key = &legend->keys[i];
        int x = MARGIN + i % LEGEND_COLUMNS * column_width;
        int y = HEADING_HEIGHT + i / LEGEND_COLUMNS * LINE_HEIGHT;
        print_rect(x, y + 4, SWATCH, SWATCH, key->colour);
        if (key->is_pale)
            print_pale(x, y + 4, SWATCH, SWATCH);
        printf("<text x='%d' y='%d' text-anchor='end'>%s</text>", x + name_offset - 8, y + 14,
               text_bytes(key->bytes).text);
        print_clipped(x + name_offset, y, column_width - name_offset - SWATCH, key->name);
        putchar('\n');
    }
}

/* ---- Regions ---- */

/* Where a chunk or a crowd of them goes. */
struct place {
    double x, width;
    int y;
};

static void print_chunk(const struct mem_dump *dump, const Tensorflow__MemChunk *chunk,
                        struct place place)
{
    printf("<g><title>%s at 0x%" PRIx64, text_bytes(chunk->size).text, chunk->address);
    if (chunk->in_use || mem_is_held(chunk)) {
        printf("%s, %s requested in step %" PRIu64 ": ", chunk->in_use ? "" : ", held",
               text_bytes(chunk->requested_size).text, chunk->step_id);
        print_escaped(mem_shown_name(chunk->op_name));
    }
    printf("</title>");
    print_rect(place.x, place.y, place.width, BAR_HEIGHT, colour_of(dump, chunk));
    /* What was not requested is paler. */
    double asked = place.width * (double)chunk->requested_size / (double)chunk->size;
    if (chunk->in_use && place.width - asked >= 1)
        print_pale(place.x + asked, place.y, place.width - asked, BAR_HEIGHT);
    printf("<path d='M%.2f %dv%d' stroke='white' stroke-width='.7'/>", place.x, place.y,
           BAR_HEIGHT);
    if (chunk->in_use && *chunk->op_name && place.width >= NAMED_WIDTH_MIN)
        print_clipped(place.x + 4, place.y + (BAR_HEIGHT - LINE_HEIGHT) / 2, place.width - 8,
                      chunk->op_name);
    puts("</g>");
}

/* Small chunks fill their place from below as far as they are taken, in the largest one's colour.
 */
static void print_crowd(const struct mem_dump *dump, Tensorflow__MemChunk *const *chunks,
                        size_t count, struct place place)
{
    const Tensorflow__MemChunk *largest = NULL;
    size_t bytes = 0, taken = 0;
    for (size_t i = 0; i < count; i++) {
        bytes += chunks[i]->size;
        if (!chunks[i]->in_use && !mem_is_held(chunks[i]))
            continue;
        taken += chunks[i]->size;
        if (!largest || chunks[i]->size > largest->size)
            largest = chunks[i];
    }
    if (!largest)
        return;
    double height = MAX(BAR_HEIGHT * (double)taken / (double)bytes, 1);
    printf("<g><title>%zu small, with %s of %s taken</title>", count, text_bytes(taken).text,
           text_bytes(bytes).text);
    /* One tiny chunk can pin a whole region, so it must show. */
    print_rect(place.x, place.y + BAR_HEIGHT - height, MAX(place.width, 2), height,
               colour_of(dump, largest));
    puts("</g>");
}

/* Draws either the chunks that are wide enough by themselves, or the rest. */
static void print_layer(const struct mem_dump *dump, const struct mem_region *region, int y,
                        bool wide)
{
    Tensorflow__MemChunk *const *chunks = region->chunks;
    double scale = WIDTH / (double)region->bytes, least = CHUNK_WIDTH_MIN / scale;
    for (size_t first = 0, end; first < region->chunk_count; first = end) {
        double bytes = (double)chunks[first]->size;
        for (end = first + 1;
             end < region->chunk_count && bytes < least && (double)chunks[end]->size < least; end++)
            bytes += (double)chunks[end]->size;
        double offset = (double)(chunks[first]->address - chunks[0]->address);
        struct place place = {MARGIN + offset * scale, bytes * scale, y};
        if (wide != ((double)chunks[first]->size >= least))
            continue;
        if (wide)
            print_chunk(dump, chunks[first], place);
        else
            print_crowd(dump, &chunks[first], end - first, place);
    }
}

static void print_region(const struct mem_dump *dump, const struct mem_region *region, int y)
{
    printf("<text x='%d' y='%d'><tspan font-weight='bold'>%s</tspan> at 0x%" PRIx64
           ": %s in use, %zu chunk%s</text>\n",
           MARGIN, y + 24, text_bytes(region->bytes).text, region->chunks[0]->address,
           text_bytes(region->bytes_in_use).text, region->chunk_count,
           region->chunk_count == 1 ? "" : "s");
    y += REGION_HEIGHT - BAR_HEIGHT;
    print_rect(MARGIN, y, WIDTH, BAR_HEIGHT, FREE_COLOUR);
    print_layer(dump, region, y, true);
    print_layer(dump, region, y, false);
    printf("<path d='M%d %dh%dv%dH%dz' fill='none' stroke='#888' stroke-width='.6'/>\n", MARGIN, y,
           WIDTH, BAR_HEIGHT, MARGIN);
}

/* ---- The recent use ---- */

static void print_history(const Tensorflow__MemoryDump *message, int y)
{
    size_t count = message->n_snap_shot, columns = MIN(count, WIDTH);
    int64_t top = 1;
    for (size_t i = 0; i < count; i++)
        top = MAX(top, message->snap_shot[i]->size);
    printf("<text x='%d' y='%d'>Bytes in use over the last %zu allocations and frees, from 0 to "
           "%s</text>\n",
           MARGIN, y + 24, count, text_bytes(top).text);
    y += REGION_HEIGHT - BAR_HEIGHT;
    print_rect(MARGIN, y, WIDTH, PLOT_HEIGHT, FREE_COLOUR);
    printf("<path fill='#56667a' d='M%d %d", MARGIN, y + PLOT_HEIGHT);
    for (size_t column = 0; column < columns; column++) {
        int64_t most = 0;
        for (size_t i = column * count / columns; i < (column + 1) * count / columns; i++)
            most = MAX(most, message->snap_shot[i]->size);
        printf("V%.1fH%.1f", y + PLOT_HEIGHT * (1 - (double)most / (double)top),
               MARGIN + WIDTH * (double)(column + 1) / (double)columns);
    }
    printf("V%dz'/>\n", y + PLOT_HEIGHT);
}

void mem_print_svg(const struct mem_dump *dump)
{
    struct legend legend = make_legend(dump);
    int drawn = (int)MIN(dump->region_count, REGIONS_DRAWN);
    size_t omitted = dump->region_count - drawn;
    int regions_y = HEADING_HEIGHT + (int)divide_up(legend.count, LEGEND_COLUMNS) * LINE_HEIGHT;
    int history_y = regions_y + drawn * REGION_HEIGHT + (omitted ? LINE_HEIGHT : 0) + 10;
    int height = history_y + MARGIN +
                 (dump->message->n_snap_shot ? REGION_HEIGHT - BAR_HEIGHT + PLOT_HEIGHT : 0);

    printf("<?xml version='1.0' encoding='UTF-8'?>\n"
           "<svg xmlns='http://www.w3.org/2000/svg' width='%d' height='%d' viewBox='0 0 %d %d' "
           "font-family='sans-serif' font-size='12' fill='#1c2430'>\n",
           WIDTH + 2 * MARGIN, height, WIDTH + 2 * MARGIN, height);
    print_rect(0, 0, WIDTH + 2 * MARGIN, height, "white");
    print_heading(dump);
    print_legend(&legend);
    for (int i = 0; i < drawn; i++)
        print_region(dump, &dump->regions[i], regions_y + i * REGION_HEIGHT);
    if (omitted)
        printf("<text x='%d' y='%d'>Regions not drawn: %zu</text>\n", MARGIN, history_y - 10,
               omitted);
    if (dump->message->n_snap_shot)
        print_history(dump->message, history_y);
    puts("</svg>");
}
