/* The library's errors as PyTorch's exceptions. */
#pragma once

#include <string>

#include <c10/util/Exception.h>
#include <verbena.h>

namespace verbena
{

/* Gloo's words, which callers match. */
constexpr const char *connection_closed = "Connection closed by peer: ";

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
    bool is_send = cause.find(setting + " for send") == end;
    std::string summary = timed_out(cause.substr(start, end - start), is_send ? "send" : "recv");
    return summary +
           cause.replace(end, setting.size(), " ms (the call's or the process group's timeout)");
}

[[noreturn]] inline void throw_error(vb_status status, const std::string &cause,
                                     const std::string &note = "")
{
    bool peer_is_gone = status == VB_ERR_PEER || (status == VB_ERR_MISMATCH &&
                                                  cause.find("vb_finalize") != std::string::npos);
    std::string text = c10::str("verbena: ", peer_is_gone ? connection_closed : "",
                                reword_timeout(cause), " (", vb_status_name(status), ")", note);
    if (status == VB_ERR_INVALID)
        C10_THROW_ERROR(Error, text);
    if (status == VB_ERR_NOMEM)
        C10_THROW_ERROR(OutOfMemoryError, text);
    C10_THROW_ERROR(DistBackendError, text);
}

inline void check(vb_status status, const std::string &note = "")
{
    if (status != VB_OK)
        throw_error(status, vb_last_error(), note);
}

} // namespace verbena

#define REQUIRE(condition, ...) TORCH_CHECK(condition, "verbena: ", __VA_ARGS__)
