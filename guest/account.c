/* Accounts, read straight from /etc: a static program cannot load NSS modules. */
#include "guest/guest.h"

#include "proto/file.h"

#include <grp.h>
#include <unistd.h>

enum { MAX_GROUPS = 256 };

/* Splits the next line of a colon-separated table; false at the end. Missing fields are empty. */
static bool next_row(char **rest, const char **fields, size_t count) {
    char *line = strsep(rest, "\n");
    if (!line)
        return false;
    for (size_t i = 0; i < count; i++)
        fields[i] = line ? strsep(&line, ":") : "";
    return true;
}

int account_find(const char *name, Account *account, Error **error) {
    AUTO_BUF Buf table = {0};
    AUTO_FREE char *own = name ? NULL : strf("%u", getuid());
    const char *fields[7];
    file_read("/etc/passwd", 16 * MIB, &table, NULL);
    for (char *rest = table.data; next_row(&rest, fields, COUNT(fields));) {
        if (!streq(fields[0], name) && !streq(fields[2], own))
            continue;
        *account = (Account){.name = xstrdup(fields[0]),
                             .uid = (uid_t)strtoul(fields[2], NULL, 10),
                             .gid = (gid_t)strtoul(fields[3], NULL, 10),
                             .home = xstrdup(fields[5]),
                             .shell = xstrdup(*fields[6] ? fields[6] : "/bin/sh")};
        return 0;
    }
    if (name || getuid() != 0)
        return error_set(error, "the box has no user \"%s\" in /etc/passwd", name ? name : own);
    /* Root can still be let in to repair that file. */
    *account = (Account){.name = xstrdup("root"), .home = xstrdup("/root"), .shell = xstrdup("/bin/sh")};
    return 0;
}

static bool is_member(const char *members, const char *name) {
    for (const char *at = members; *at; at += strcspn(at, ","), at += *at == ',') {
        const char *rest = str_after(at, name);
        if (rest && (!*rest || *rest == ','))
            return true;
    }
    return false;
}

int account_enter(const Account *account, Error **error) {
    if (account->uid == getuid())
        return 0;
    AUTO_BUF Buf table = {0};
    gid_t groups[MAX_GROUPS] = {account->gid};
    size_t count = 1;
    const char *fields[4];
    file_read("/etc/group", 16 * MIB, &table, NULL);
    for (char *rest = table.data; count < MAX_GROUPS && next_row(&rest, fields, COUNT(fields));)
        if (is_member(fields[3], account->name))
            groups[count++] = (gid_t)strtoul(fields[2], NULL, 10);
    if (setgroups(count, groups) < 0 || setgid(account->gid) < 0 || setuid(account->uid) < 0)
        return error_errno(error, "cannot become %s in the box", account->name);
    return 0;
}

void account_clear(Account *account) {
    free(account->name);
    free(account->home);
    free(account->shell);
    *account = (Account){0};
}
