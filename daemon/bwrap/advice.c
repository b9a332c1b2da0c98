/* Why a host refuses namespaces, and how to mend that. */
#include "daemon/bwrap/launch.h"

#include "daemon/mounts/mounts.h"
#include "proto/file.h"

#define STOCK_PROFILE "/etc/apparmor.d/bwrap-userns-restrict"

static bool setting_is(const char *path, const char *value) {
    AUTO_BUF Buf text = {0};
    return file_read(path, 4 * KIB, &text, NULL) == 0 && streq(buf_text(&text), value);
}

/* A profile is attached to a program's real path. A writable mount makes its namespace before bwrap does. */
static const char *apparmor_advice(void) {
    static Buf text;
    AUTO_FREE char *found = program_find("bwrap");
    AUTO_FREE char *bwrap = found ? realpath(found, NULL) : NULL;
    AUTO_FREE char *confine = confine_program();
    buf_clear(&text);
    buf_printf(
        &text,
        "AppArmor restricts unprivileged user namespaces on this host, and a bubblewrap box needs them.\n"
        "To allow them, put this in /etc/apparmor.d/agentbox and run `systemctl reload apparmor`:\n"
        "  abi <abi/4.0>,\n"
        "  profile agentbox-bwrap \"%s\" flags=(unconfined) { userns, }\n"
        "  profile agentbox-confine \"%s\" flags=(unconfined) { userns, }",
        bwrap ? bwrap : "/usr/bin/bwrap", confine);
    /* It lets bwrap start, and then denies the helper the capabilities that set the box's network up. */
    if (file_exists(STOCK_PROFILE))
        buf_printf(&text, "\nFirst turn the host's own profile for bwrap off: aa-disable " STOCK_PROFILE);
    return text.data;
}

const char *namespace_advice(const char *said) {
    static const char *const signs[] = {"namespace",   "uid map",       "uid_map",
                                        "RTM_NEWADDR", "not permitted", "setgroups"};
    bool refused = false;
    for (size_t i = 0; i < COUNT(signs); i++)
        refused |= strstr(said, signs[i]) != NULL;
    if (!refused)
        return NULL;
    if (setting_is("/proc/sys/user/max_user_namespaces", "0\n") || strstr(said, "ENOSPC") ||
        strstr(said, "No space left"))
        return "This host allows no more user namespaces, and a bubblewrap box needs them. As root, run\n"
               "  sysctl user.max_user_namespaces=15000";
    if (setting_is("/proc/sys/kernel/apparmor_restrict_unprivileged_userns", "1\n"))
        return apparmor_advice();
    if (setting_is("/proc/sys/kernel/unprivileged_userns_clone", "0\n"))
        return "This host forbids unprivileged user namespaces, and a bubblewrap box needs them. As root, "
               "run\n"
               "  sysctl kernel.unprivileged_userns_clone=1";
    if (strstr(said, "namespace") || strstr(said, "mount proc"))
        return "This host refuses the user namespaces that a bubblewrap box needs. In a container, start "
               "that\n"
               "with --privileged; otherwise look for a seccomp, AppArmor or SELinux rule against them.";
    return NULL;
}
