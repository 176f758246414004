#include <criterion/criterion.h>
#include <string.h>

#include "base/message.h"
#include "bootstrap/member_info.h"

/* 0.1.0 sends its settings, and no line after them. */
Test(member_info, a_rank_of_the_first_release_is_refused)
{
    static struct settings settings;
    char released[4 * KIB] = "";
    struct address address;
    Verbena__MemberInfo *ours, theirs = VERBENA__MEMBER_INFO__INIT;
    cr_assert(address_parse("127.0.0.1", 0, &address) == VB_OK);
    cr_assert(member_info_complete(theirs, &settings, &address, &ours) == VB_OK);
    settings_describe_shared(&settings, released, sizeof released);
    theirs.shared_settings = released;

    cr_assert(member_info_check_settings(ours, "rank 0", ours, "rank 1") == VB_OK);
    cr_assert(member_info_check_settings(ours, "rank 0", &theirs, "rank 1") == VB_ERR_MISMATCH);
    cr_assert(strstr(vb_last_error(), "rank 0 and rank 1 run releases"));
    message_free(&ours);
}
