/* What a box makes in a mount belongs to the host's user. With the set-user-ID bit, such a program would run
 * as that user for whoever else on the host starts it. No mount flag keeps the bit from being set. */
#include "confine/modes.h"

#include <errno.h>
#include <seccomp.h>
#include <sys/stat.h>

/* Too new for some releases of libseccomp to name; it is the same on every architecture. */
enum { FCHMODAT2 = 452 };

int forbid_setuid_files(Error **error) {
    const struct {
        int call;
        unsigned mode_argument;
    } calls[] = {{SCMP_SYS(chmod), 1},  {SCMP_SYS(fchmod), 1}, {SCMP_SYS(fchmodat), 2},
                 {FCHMODAT2, 2},        {SCMP_SYS(creat), 1},  {SCMP_SYS(open), 2},
                 {SCMP_SYS(openat), 3}, {SCMP_SYS(mknod), 1},  {SCMP_SYS(mknodat), 2}};
    scmp_filter_ctx filter = seccomp_init(SCMP_ACT_ALLOW);
    /* A filter cannot see the mode that openat2 is given; its callers all make do with openat. */
    int status = filter ? seccomp_rule_add(filter, SCMP_ACT_ERRNO(ENOSYS), SCMP_SYS(openat2), 0) : -ENOMEM;
    for (size_t i = 0; i < COUNT(calls) && status == 0; i++)
        status = seccomp_rule_add(filter, SCMP_ACT_ERRNO(EPERM), calls[i].call, 1,
                                  SCMP_CMP(calls[i].mode_argument, SCMP_CMP_MASKED_EQ, S_ISUID, S_ISUID));
    if (status == 0)
        status = seccomp_load(filter);
    seccomp_release(filter);
    errno = -status;
    return status < 0 ? error_errno(error, "cannot load a seccomp filter") : 0;
}
