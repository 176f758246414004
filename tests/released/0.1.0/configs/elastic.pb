
static (