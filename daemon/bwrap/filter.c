/* A deny-list, because a box must run any compiler, debugger and runtime. Commands may make user namespaces
 * of their own, as Nix, Chromium and the agents' own sandboxes do; so the list also closes the parts of the
 * kernel that such a namespace would open. */
#include "daemon/bwrap/filter.h"

#include "proto/file.h"

#include <errno.h>
#include <linux/netlink.h>
#include <netinet/in.h>
#include <seccomp.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#define EQUALS(index, value)                                                                                 \
    SCMP_CMP(index, SCMP_CMP_MASKED_EQ, UINT32_MAX, value) /* the kernel reads an int */

/* Too new for some releases of libseccomp to name; the numbers are the same on every architecture. */
enum { QUOTACTL_FD = 443, FCHMODAT2 = 452, SETXATTRAT = 463 };

typedef struct Filter {
    scmp_filter_ctx context;
    int status; /* the first failure */
} Filter;

static void refuse(Filter *filter, int call, int number, unsigned count, const struct scmp_arg_cmp *when) {
    if (filter->status == 0)
        filter->status = seccomp_rule_add_array(filter->context, SCMP_ACT_ERRNO(number), call, count, when);
}

static void refuse_all(Filter *filter, const char *names, int number) {
    AUTO_FREE char *list = xstrdup(names);
    for (char *rest = list, *name; (name = strsep(&rest, " "));)
        refuse(filter, seccomp_syscall_resolve_name(name), number, 0, NULL);
}

static void add_socket_rules(Filter *filter) {
    /* AF_VSOCK above all, which no network namespace confines. */
    for (unsigned family = 0; family < AF_NETLINK; family++)
        if (family != AF_UNIX && family != AF_INET && family != AF_INET6)
            refuse(filter, SCMP_SYS(socket), EAFNOSUPPORT, 1, &SCMP_A0(SCMP_CMP_EQ, family));
    refuse(filter, SCMP_SYS(socket), EAFNOSUPPORT, 1, &SCMP_A0(SCMP_CMP_GT, AF_NETLINK));
    static const unsigned protocols[] = {NETLINK_NETFILTER, NETLINK_XFRM};
    for (size_t i = 0; i < COUNT(protocols); i++)
        refuse(filter, SCMP_SYS(socket), EPROTONOSUPPORT, 2,
               (const struct scmp_arg_cmp[]){SCMP_A0(SCMP_CMP_EQ, AF_NETLINK), EQUALS(2, protocols[i])});
    /* The older way into netfilter: replacing a table of iptables, ip6tables, arptables or ebtables. */
    static const unsigned tables[][2] = {{SOL_IP, 64}, {SOL_IPV6, 64}, {SOL_IP, 96}, {SOL_IP, 128}};
    for (size_t i = 0; i < COUNT(tables); i++)
        refuse(filter, SCMP_SYS(setsockopt), ENOTSUP, 2,
               (const struct scmp_arg_cmp[]){EQUALS(1, tables[i][0]), EQUALS(2, tables[i][1])});
}

/* What a box makes in a writable mount belongs to the host's user, and a set-user-ID program would run as
 * that user for whoever else starts it. Root's group and file capabilities are as dangerous. open() can set
 * the bits too, but the kernel clears them as soon as the file gets any content. */
static void add_set_id_rules(Filter *filter, bool as_root) {
    const struct {
        int call;
        unsigned mode; /* which argument */
    } calls[] = {{SCMP_SYS(chmod), 1}, {SCMP_SYS(fchmod), 1}, {SCMP_SYS(fchmodat), 2}, {FCHMODAT2, 2}};
    for (size_t i = 0; i < COUNT(calls); i++)
        for (unsigned bit = as_root ? S_ISGID : S_ISUID; bit <= S_ISUID; bit <<= 1)
            refuse(filter, calls[i].call, EPERM, 1, &SCMP_CMP(calls[i].mode, SCMP_CMP_MASKED_EQ, bit, bit));
    if (!as_root)
        return;
    refuse_all(filter, "setxattr lsetxattr fsetxattr", ENOTSUP);
    refuse(filter, SETXATTRAT, ENOTSUP, 0, NULL);
}

static void add_rules(Filter *filter, bool writes_to_host) {
    /* Typing into a terminal. */
    refuse(filter, SCMP_SYS(ioctl), EPERM, 1, &EQUALS(1, TIOCSTI));
    refuse(filter, SCMP_SYS(ioctl), EPERM, 1, &EQUALS(1, TIOCLINUX));
    /* The user's keyrings and the kernel's log belong to no namespace. */
    refuse_all(filter, "add_key keyctl request_key syslog", EPERM);
    refuse_all(filter,
               "bpf perf_event_open userfaultfd open_by_handle_at kexec_load kexec_file_load init_module "
               "finit_module delete_module acct swapon swapoff reboot quotactl iopl ioperm uselib "
               "modify_ldt vm86 vm86old",
               EPERM);
    refuse(filter, QUOTACTL_FD, EPERM, 0, NULL);
    /* Its operations bypass this filter. Runtimes take ENOSYS as the cue to do without. */
    refuse_all(filter, "io_uring_setup io_uring_enter io_uring_register", ENOSYS);
    add_socket_rules(filter);
    if (writes_to_host)
        add_set_id_rules(filter, geteuid() == 0);
}

static int compile(bool writes_to_host, Buf *program, Error **error) {
    /* Calls of another architecture, 32-bit ones among them, end the process. */
    Filter filter = {.context = seccomp_init(SCMP_ACT_ALLOW)};
    if (!filter.context)
        return error_set(error, "cannot make a seccomp filter");
    filter.status = seccomp_attr_set(filter.context, SCMP_FLTATR_ACT_BADARCH, SCMP_ACT_KILL_PROCESS);
    add_rules(&filter, writes_to_host);
    AUTO_CLOSE int fd = memfd_create("filter", MFD_CLOEXEC);
    int status = filter.status < 0 ? filter.status : seccomp_export_bpf(filter.context, fd);
    seccomp_release(filter.context);
    errno = -status;
    if (status < 0 || lseek(fd, 0, SEEK_SET) < 0)
        return error_errno(error, "cannot make the seccomp filter");
    return fd_read_all(fd, MIB, program, error);
}

const Buf *filter_program(bool writes_to_host, Error **error) {
    static Buf programs[2];
    Buf *program = &programs[writes_to_host];
    if (!program->length && compile(writes_to_host, program, error) < 0) {
        buf_clear(program);
        return NULL;
    }
    return program;
}
