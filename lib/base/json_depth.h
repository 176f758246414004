/* jansson's parser recurses for each open bracket, up to 2,048 deep, which overflows a small stack.
 * So text from outside is measured before it is parsed. */
#pragma once

#include "base/util.h"

/* The most brackets that are open at once, outside strings. The text need not be valid JSON. */
int json_text_depth(const char *text, size_t bytes);
