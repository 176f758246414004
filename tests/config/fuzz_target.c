#include "tests/config/fuzz_target.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/printable.h"

int fuzz_texts_accepted;

static bool is_fit_to_print(const char *error)
{
    char shown[ERROR_TEXT_MAX];
    printable_copy(shown, sizeof shown, error);
    return strstr(error, "vb_config_load_bytes: data") == error && strcmp(shown, error) == 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes)
{
    vb_config *config;
    if (vb_config_create(&config) != VB_OK)
        abort();
    for (vb_encoding encoding = 0; encoding <= VB_ENCODING_TEXT; encoding++) {
        for (vb_config_message message = 0; message <= VB_CONFIG_BATCHING_OPTIONS; message++) {
            vb_status status = vb_config_load_bytes(config, message, encoding, data, bytes);
            fuzz_texts_accepted += status == VB_OK && encoding == VB_ENCODING_TEXT;
            if (status != VB_OK &&
                (status != VB_ERR_INVALID || !is_fit_to_print(vb_last_error()))) {
                fprintf(stderr, "%s: %s\n", vb_status_name(status), vb_last_error());
                abort();
            }
        }
    }
    vb_config_destroy(config);
    return 0;
}
