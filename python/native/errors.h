/* The library's errors as PyTorch's exceptions. */
#pragma once

#include <string>

#include <c10/util/Exception.h>
#include <verbena.h>

namespace verbena
{

/* Gloo's words for it, which callers match. */
inline std::string timed_out(const std::string &milliseconds, const std::string &operation)
{
    return "Timed out waiting " + milliseconds + "ms for " + operation + " operation to complete: ";
}

/* The library names its own setting for an operation's deadline, which has no effect here. */
inline std::string reword_timeout(std::string cause)
{
    const std::string verb = "waited ", setting = " ms (VERBENA_TIMEOUT_MS, or opts.timeout_ms)";
    size_t end = cause.find(setting), start = cause.rfind(verb, end);
    if (end == std::string::npos || start == std::string::npos)
        return cause;
    start += verb.size();
    std::string summary = timed_out(cause.substr(start, end - start), "recv");
    return summary + cause.replace(end, setting.size(), " ms (the process group's timeout)");
}

[[noreturn]] inline void throw_error(vb_status status, const std::string &cause)
{
    std::string text =
        c10::str("verbena: ", reword_timeout(cause), " (", vb_status_name(status), ")");
    if (status == VB_ERR_INVALID)
        C10_THROW_ERROR(Error, text);
    if (status == VB_ERR_NOMEM)
        C10_THROW_ERROR(OutOfMemoryError, text);
    C10_THROW_ERROR(DistBackendError, text);
}

inline void check(vb_status status)
{
    if (status != VB_OK)
        throw_error(status, vb_last_error());
}

} // namespace verbena

#define REQUIRE(condition, ...) TORCH_CHECK(condition, "verbena: ", __VA_ARGS__)
