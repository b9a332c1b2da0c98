#include "daemon/lifetime.h"

#include "config.h"
#include "daemon/base/paths.h"
#include "daemon/rpc/rpc.h"

#include <systemd/sd-daemon.h>
#include <unistd.h>

TABLE_DECLARE(daemon_tasks, DaemonTask);

static bool quitting;
static WaitQueue quit;

void daemon_live(TaskGroup *group) {
    TABLE_FOREACH (task, daemon_tasks)
        task_spawn(group, (*task)->run, NULL);
    sd_notify(false, "READY=1");
    uint64_t watchdog_us = 0;
    int interval = sd_watchdog_enabled(false, &watchdog_us) > 0 ? (int)(watchdog_us / 2000) : -1;
    while (!quitting)
        if (waitq_wait(&quit, interval) < 0)
            sd_notify(false, "WATCHDOG=1");
    sd_notify(false, "STOPPING=1");
    TABLE_FOREACH (task, daemon_tasks)
        if ((*task)->finish)
            (*task)->finish();
}

void daemon_quit(void) {
    quitting = true;
    waitq_wake(&quit);
}

static int info_run(Call *call, UNUSED Error **error) {
    AUTO_JSON Json *info = JSON_OBJECT("version", VERSION, "state", paths.state, "cache", paths.cache, "run",
                                       paths.run, "data", paths.data);
    json_merge(call->result, info);
    json_set_int(call->result, "pid", getpid());
    return 0;
}

RPC_METHOD(info_method) = {"daemon.info", "", info_run};

static int stop_run(Call *call, Error **error) {
    daemon_quit();
    return info_run(call, error);
}

RPC_METHOD(stop_method) = {"daemon.stop", "", stop_run};
