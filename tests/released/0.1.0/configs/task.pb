
static (