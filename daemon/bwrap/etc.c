/* The files of the box's own in /etc. The helper adds links to the rest of the host's. */
#include "daemon/bwrap/layout.h"

#include "guest/net/net.h"
#include "proto/file.h"
#include "proto/sandbox.h"
#include "proto/text.h"

#include <unistd.h>

#define DEV_SHELL "/etc/agentbox-dev-shell"
#define SYSTEM_PATH "/usr/local/bin:/usr/bin:/bin"

enum { NOBODY = 65534 };

/* Bash, whatever the user's shell is: a dev shell is a bash script, and not every shell reads /etc/profile.
 */
static char *find_bash(const Layout *layout) {
    for (size_t i = 0; i < layout->path.count; i++) {
        AUTO_FREE char *path = strf("%s/bash", layout->path.items[i]);
        if (access(path, X_OK) == 0 && !strpbrk(path, ":\n"))
            return TAKE(path);
    }
    return xstrdup(file_exists("/bin/bash") ? "/bin/bash" : "/bin/sh");
}

static void add_accounts(Layout *layout, const char *user) {
    AUTO_FREE char *shell = find_bash(layout);
    AUTO_FREE char *users = strf("%s:x:%d:%d::%s:%s\nnobody:x:%d:%d::/:/bin/false\n", user, SANDBOX_USER_ID,
                                 SANDBOX_USER_ID, layout->home, shell, NOBODY, NOBODY);
    AUTO_FREE char *groups = strf("%s:x:%d:\nnogroup:x:%d:\n", user, SANDBOX_USER_ID, NOBODY);
    layout_add_file(layout, "/etc/passwd", users);
    layout_add_file(layout, "/etc/group", groups);
    layout_add_file(layout, "/etc/nsswitch.conf", "passwd: files\ngroup: files\nhosts: files dns\n");
}

static void add_hostname(Layout *layout, const char *name) {
    AUTO_FREE char *line = strf("%s\n", name);
    AUTO_FREE char *hosts = strf("127.0.0.1 localhost %s\n::1 localhost\n", name);
    strv_add(&layout->options, "--hostname", name);
    layout_add_file(layout, "/etc/hostname", line);
    layout_add_file(layout, "/etc/hosts", hosts);
    layout_add_file(layout, "/etc/resolv.conf", "nameserver " NET_ADDRESS "\n");
}

static void set_path(Layout *layout, const char *profile) {
    AUTO_STRV Strv folders = {0};
    strv_take(&folders, strf("%s/.local/bin", layout->home));
    if (profile)
        strv_take(&folders, strf("%s/bin", profile));
    for (size_t i = 0; i < layout->path.count; i++)
        strv_add(&folders, layout->path.items[i]);
    if (!strv_has(&layout->path, "/usr/bin"))
        strv_add(&folders, SYSTEM_PATH);
    AUTO_FREE char *path = strv_join(&folders, ":");
    json_set_str(layout->variables, "PATH", path);
}

static void set_nix(Layout *layout, Json *manifest) {
    /* A store under the home: the host's is read-only, and its daemon would build outside the box. */
    AUTO_FREE char *config = strf("store = %s/.local/share/nix/root\nbuild-users-group =\n%s", layout->home,
                                  json_flag(manifest, "settings.development.nix.enableFlakes")
                                      ? "extra-experimental-features = nix-command flakes\n"
                                      : "");
    json_set_str(layout->variables, "NIX_CONFIG", config);
    /* What programs on NixOS cannot do without. */
    static const char *const kept[] = {"LOCALE_ARCHIVE", "TZDIR", "NIX_LD", "NIX_LD_LIBRARY_PATH"};
    for (size_t i = 0; file_exists("/etc/NIXOS") && i < COUNT(kept); i++) {
        const char *value = getenv(kept[i]);
        if (value)
            json_set_str(layout->variables, kept[i], value);
    }
}

static void add_profile(Layout *layout, Json *manifest) {
    const char *shell = json_str(manifest, "settings.user.shell");
    const char *dev_shell = json_str(manifest, "sandbox.devEnv");
    AUTO_BUF Buf script = {0};
    json_object_object_foreach (layout->variables, name, value) {
        AUTO_FREE char *word = text_shell_word(json_object_get_string(value));
        buf_printf(&script, "export %s=%s\n", name, word);
    }
    if (dev_shell) {
        /* A shellHook expects to be in the project. */
        AUTO_FREE char *project = text_shell_word(json_str(manifest, "settings.project.destPath"));
        layout_add_file(layout, DEV_SHELL, dev_shell);
        buf_printf(&script, "agentbox_from=$PWD\ncd %s 2>/dev/null\n. " DEV_SHELL "\ncd \"$agentbox_from\"\n",
                   project);
    }
    buf_printf(&script, "case $- in *i*) PS1='\\u@\\h:\\w\\$ ' ;; esac\n");
    if (shell && !streq(shell, "bash")) {
        AUTO_FREE char *word = text_shell_word(shell);
        buf_printf(&script,
                   "if agentbox_shell=$(command -v %s); then\n    export SHELL=\"$agentbox_shell\"\n"
                   "    case $- in *c*) ;; *i*) exec \"$SHELL\" ;; esac\nfi\n",
                   word);
    }
    layout_add_file(layout, "/etc/profile", script.data);
}

void layout_add_etc(Layout *layout, Json *manifest) {
    strv_add(&layout->options, "--perms", "0755", "--dir", "/etc");
    /* The host's files seem to be nobody's, and ssh will not start if its config includes such a file. */
    strv_add(&layout->options, "--symlink", SANDBOX_HOST "/etc/ssh/ssh_known_hosts",
             "/etc/ssh/ssh_known_hosts");
    add_accounts(layout, json_str(manifest, "settings.user.name"));
    add_hostname(layout, json_str(manifest, "settings.vm.hostname"));
    set_path(layout, json_str(manifest, "sandbox.profile"));
    set_nix(layout, manifest);
    add_profile(layout, manifest);
}
