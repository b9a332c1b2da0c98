/* A login shell costs far more than most commands, so its environment is captured once and kept in a file:
 * a stamp of the start-up files, then the variables, each ended by a NUL. */
#include "guest/guest.h"

#include "proto/file.h"

#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

enum { LOGIN_TIMEOUT_MS = 300000 };

static uint64_t stamp_of(const Account *account) {
    /* The stock .profile adds the last two to PATH only if they exist. */
    static const char *const files[] = {"/etc/profile",
                                        "/etc/profile.d",
                                        "/etc/environment",
                                        ".profile",
                                        ".bash_profile",
                                        ".bashrc",
                                        ".zshenv",
                                        ".zprofile",
                                        ".config/fish/config.fish",
                                        ".nvm/alias/default",
                                        ".local/bin",
                                        "bin"};
    AUTO_CLOSE int home = open(account->home, O_PATH | O_CLOEXEC);
    uint64_t stamp = 0;
    for (const char *at = account->shell; *at; at++)
        stamp = stamp * 31 + (unsigned char)*at;
    for (size_t i = 0; i < COUNT(files); i++) {
        struct stat status = {0};
        fstatat(home, files[i], &status, 0);
        stamp = stamp * 1000003 + (uint64_t)status.st_ctim.tv_sec * 1000000000 +
                (uint64_t)status.st_ctim.tv_nsec + (uint64_t)status.st_size;
    }
    return stamp;
}

void plain_environment(const Account *account, Strv *environment) {
    strv_take(environment, strf("HOME=%s", account->home));
    strv_take(environment, strf("USER=%s", account->name));
    strv_take(environment, strf("LOGNAME=%s", account->name));
    strv_take(environment, strf("SHELL=%s", account->shell));
    strv_add(
        environment, "LANG=C.UTF-8",
        "PATH=/run/wrappers/bin:/run/current-system/sw/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:"
        "/sbin:/bin");
}

__attribute__((noreturn)) static void run_login_shell(const Account *account, int output) {
    Strv environment = {0};
    plain_environment(account, &environment);
    strv_add(&environment, "AGENTBOX_HELPER=" GUEST_RUN_DIR "/agentbox-guest");
    int null = open("/dev/null", O_RDWR);
    dup2(null, STDIN_FILENO);
    dup2(output, STDOUT_FILENO);
    dup2(null, STDERR_FILENO);
    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
    signal(SIGPIPE, SIG_DFL);
    if (setsid() >= 0 && account_enter(account, NULL) == 0 && (chdir(account->home) == 0 || chdir("/") == 0))
        execle(account->shell, account->shell, "-l", "-c", "exec \"$AGENTBOX_HELPER\" --print-environment",
               NULL, environment.items);
    _exit(127);
}

static void capture(const Account *account, Buf *variables) {
    /* A file, not a pipe: a profile may leave a process behind that holds it open. */
    AUTO_CLOSE int output = memfd_create("environment", MFD_CLOEXEC);
    pid_t pid = output < 0 ? -1 : fork();
    if (pid == 0)
        run_login_shell(account, output);
    if (pid < 0)
        return;
    AUTO_CLOSE int ended = (int)syscall(SYS_pidfd_open, pid, 0);
    if (poll(&(struct pollfd){.fd = ended, .events = POLLIN}, 1, LOGIN_TIMEOUT_MS) <= 0)
        kill(-pid, SIGKILL);
    waitpid(pid, NULL, 0);
    lseek(output, 0, SEEK_SET);
    fd_read_all(output, 2 * MIB, variables, NULL);
    buf_consume(variables, strlen(buf_text(variables)));
}

static char *saved_path(const Account *account) {
    return strf(GUEST_RUN_DIR "/environment.%u", account->uid);
}

void login_forget(const Account *account) {
    AUTO_FREE char *path = saved_path(account);
    unlink(path);
}

void login_environment(const Account *account, Strv *environment) {
    AUTO_FREE char *path = saved_path(account);
    AUTO_FREE char *stamp = strf("%s %llx", account->name, (unsigned long long)stamp_of(account));
    AUTO_BUF Buf saved = {0};
    if (file_read(path, 4 * MIB, &saved, NULL) < 0 || !streq(buf_text(&saved), stamp)) {
        AUTO_BUF Buf variables = {0};
        capture(account, &variables);
        buf_clear(&saved);
        buf_add(&saved, stamp, strlen(stamp));
        buf_add(&saved, variables.data, variables.length);
        file_write(path, saved.data, saved.length, 0600, NULL);
    }
    static const char *const passing[] = {"AGENTBOX_HELPER=", "PWD=", "OLDPWD=", "SHLVL=", "_="};
    for (size_t at = strlen(stamp) + 1; at < saved.length; at += strlen(saved.data + at) + 1) {
        bool keep = strchr(saved.data + at, '=');
        for (size_t i = 0; i < COUNT(passing); i++)
            keep &= !str_after(saved.data + at, passing[i]);
        if (keep)
            strv_add(environment, saved.data + at);
    }
    /* A profile that exits or hangs must not lock the user out of mending it. */
    if (environment->count)
        return;
    dprintf(STDERR_FILENO,
            "agentbox: the login scripts exited or took over %d s, so the command lacks their variables\n",
            LOGIN_TIMEOUT_MS / 1000);
    plain_environment(account, environment);
}
