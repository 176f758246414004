/* A file is opened for each line. So the library holds no descriptor after vb_finalize, and
 * processes that share a file keep all their lines. */
#include "base/log.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "base/text.h"

#define FILE_NAME_MAX 1280

static atomic_int threshold = LOG_WARN;
static atomic_int own_rank = -1;

static atomic_bool has_file;
static pthread_mutex_t file_lock = PTHREAD_MUTEX_INITIALIZER;
static char file_path[PATH_MAX + FILE_NAME_MAX];

void log_configure(enum log_level level, int rank)
{
    threshold = level;
    own_rank = rank;
}

static struct short_text host_name(void)
{
    struct short_text name = {""};
    gethostname(name.text, sizeof name.text - 1);
    return name;
}

static void append_expanded(char *path, size_t capacity, const char *name)
{
    for (; *name; name++) {
        int letter = name[0] == '%' && name[1] && strchr("hp%", name[1]) ? *++name : 0;
        if (letter == 'h')
            text_append(path, capacity, "%s", host_name().text);
        else if (letter == 'p')
            text_append(path, capacity, "%d", getpid());
        else
            text_append(path, capacity, "%c", *name);
    }
}

static bool is_standard_stream(const char *name)
{
    return !strcmp(name, "/dev/stdout") || !strcmp(name, "/dev/stderr");
}

bool log_can_write(const char *name)
{
    char path[FILE_NAME_MAX] = "";
    struct stat file;
    if (is_standard_stream(name))
        return true;
    append_expanded(path, sizeof path, name);
    if (stat(path, &file) != 0)
        return errno == ENOENT && path[strlen(path) - 1] != '/' &&
               access(dirname(path), W_OK | X_OK) == 0;
    errno = EISDIR;
    return !S_ISDIR(file.st_mode) && access(path, W_OK) == 0;
}

void log_use_file(const char *name)
{
    pthread_mutex_lock(&file_lock);
    has_file = name[0] && strcmp(name, "/dev/stderr") != 0;
    /* The program may change its folder later. */
    if (has_file && name[0] != '/' && getcwd(file_path, PATH_MAX))
        text_append(file_path, sizeof file_path, "/");
    else
        file_path[0] = '\0';
    append_expanded(file_path, sizeof file_path, name);
    pthread_mutex_unlock(&file_lock);
}

static bool write_to_file(const char *line)
{
    pthread_mutex_lock(&file_lock);
    /* Opened anew, a redirected stdout would get an offset of its own. */
    int fd = is_standard_stream(file_path)
                 ? fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, 0)
                 : open(file_path, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC | O_NONBLOCK, 0666);
    pthread_mutex_unlock(&file_lock);
    if (fd < 0)
        return false;
    bool written = write(fd, line, strlen(line)) == (ssize_t)strlen(line);
    close(fd);
    return written;
}

void log_line(enum log_level level, const char *format, ...)
{
    if ((int)level > threshold)
        return;
    /* The line is put together here, since fprintf takes 8 KiB of stack for an unbuffered stream.
     */
    int saved_errno = errno, rank = own_rank;
    char line[ERROR_TEXT_MAX + 160] = "";
    text_append(line, sizeof line, "%s verbena", host_name().text);
    if (rank >= 0)
        text_append(line, sizeof line, "[%d]", rank);
    text_append(line, sizeof line, ": %s", level == LOG_WARN ? "warning: " : "");
    va_list arguments;
    va_start(arguments, format);
    errno = saved_errno;
    vsnprintf(line + strlen(line), ERROR_TEXT_MAX, format, arguments);
    va_end(arguments);
    text_append(line, sizeof line, "\n");
    if (!has_file || !write_to_file(line))
        fputs(line, stderr);
    errno = saved_errno;
}
