/* A box: its stored record, its life cycle, and the hooks by which backends and services take part.
 *
 *   stopped -> building -> starting -> running <-> suspended        any start may end in failed
 *
 * Only one operation changes a box at a time (box_operate). Commands and connections need no lock: they ask
 * box_ready(), and fail cleanly if the box goes away under them. */
#pragma once

#include "daemon/link/link.h"
#include "daemon/rpc/rpc.h"

typedef struct Box Box;
typedef struct Exec Exec;

typedef enum BoxState {
    BOX_STOPPED,
    BOX_BUILDING,
    BOX_STARTING,
    BOX_RUNNING,
    BOX_SUSPENDED,
    BOX_FAILED
} BoxState;

/* How the guest came to be there. */
typedef enum Arrival {
    ARRIVED_BOOTED,   /* a fresh system: nothing is mounted or set up yet */
    ARRIVED_RESUMED,  /* as we left it: after a wake-up, a new daemon or a new helper */
    ARRIVED_RESTORED, /* its memory and disk come from a snapshot, perhaps of another box */
} Arrival;

/* A backend only starts, ends and copies a box, and hands over a stream to its helper. */
typedef struct Backend {
    const char *name;
    /* Makes whatever storage the box still lacks. */
    int (*prepare)(Box *box, Error **error);
    /* Launches the box and returns the stream. With saved memory it continues from that, or fails with the
     * kind "memory" after dropping it. */
    int (*start)(Box *box, Error **error);
    /* For a backend with saved memory: the helper in it stays silent. Returns true if that was a template's,
     * which is then dropped. */
    bool (*drop_template)(Box *box);
    /* Optional: the helper of a freshly booted box answers, and nothing has been sent to it yet. */
    void (*booted)(Box *box);
    /* The stream of a box that an earlier daemon started, or -1 if it is not running. */
    int (*reconnect)(Box *box);
    /* Optional: the running box's file for mux_set_bulk(), or -1. */
    int (*open_bulk)(Box *box);
    /* Ends it at once and waits until it is gone. Not running is no error. */
    int (*kill)(Box *box, Error **error);
    /* Optional: appends what may explain a failed start. */
    void (*explain)(Box *box, Buf *text);
    /* Optional: adds "accel", "disk", "memoryBytes" and the like. */
    void (*status)(Box *box, Json *status);

    /* Optional: ends and removes whatever belongs to no box, when the daemon starts. */
    void (*clean)(void);

    /* Records the present state of the box in `disk`, a copy of box_disk(), with any files of its own in
     * `folder`. */
    int (*capture)(Box *box, Json *disk, const char *folder, Error **error);
    /* Makes `disk`, a copy of a captured one, fit to become box_disk() of this box, which is left as it is.
     * With "once" set in it, nothing else will use the capture, so its files may be taken. */
    int (*derive)(Box *box, Json *disk, const char *folder, Error **error);
    /* Optional: saves the memory so that start() continues from it, and ends the box. */
    int (*suspend)(Box *box, Error **error);
} Backend;

#define BOX_BACKEND(id) TABLE_ROW(box_backends, Backend, id)

/* A service adds one concern to every box. All hooks are optional and run in tasks, in ascending order (those
 * that take something down, in descending order). */
typedef struct BoxService {
    int order;
    /* The box is about to run, or was found running or suspended: check the config, open host listeners. */
    int (*activate)(Box *box, Error **error);
    /* The box has stopped. Its active_tasks are gone. May be called without activate(). */
    void (*deactivate)(Box *box);
    /* A session with the helper began. A failure stops the box. After a crash it is repeated with the same
     * arrival. */
    int (*attach)(Box *box, Arrival arrival, Error **error);
    /* The session is over, and the box's session_tasks are gone. May be called without attach(). */
    void (*detach)(Box *box);
    /* After each start, and on each `up`: do what is still owed. A failure fails the call but leaves the box
     * running. */
    int (*up)(Box *box, Error **error);
    /* Before a clean stop or a suspend, while the helper still answers. */
    void (*before_stop)(Box *box);
    /* Around a snapshot: between the two, box_disk() and box_disk_path() must match the guest's disk. */
    int (*freeze)(Box *box, Error **error);
    void (*thaw)(Box *box);
    /* Fails if destroying the running box would lose work. Not asked when the user forces it. */
    int (*check_destroy)(Box *box, Error **error);
    /* Whether the box holds anything for check_destroy(), which is worth starting it for. */
    bool (*may_hold_work)(Box *box);
    /* The stopped box gets another disk. Without this hook the service is released, which is safe only if no
     * call keeps its box_slot() over a wait. */
    void (*reset)(Box *box);
    /* Frees box_slot(); the box is leaving memory. */
    void (*release)(Box *box);

    void (*environment)(Box *box, Json *variables); /* adds to that of every command */
    int (*before_exec)(Box *box, Exec *exec, Error **error);
    void (*after_exec)(Box *box, Exec *exec);
    void (*status)(Box *box, Json *status);

    /* Serves, as a task of the session, each channel that the helper opens with this "op". */
    const char *accepts;
    void (*accept)(Box *box, Remote *remote, Json *request);
} BoxService;

#define BOX_SERVICE(id) TABLE_ROW(box_services, BoxService, id)

enum {
    ORDER_SYSTEM = 10, /* clock, hostname, the manifest's files and activation: the user exists after this */
    ORDER_NETWORK = 20,
    ORDER_PACKAGES = 30,
    ORDER_MOUNTS = 40,
    ORDER_SHARES = 50,
    ORDER_WORKSPACE = 60,
    ORDER_SSH = 70,
    ORDER_HOOKS = 80,
    ORDER_LAST = 90,
};

#define BOX_MAX_SERVICES 32

struct Box {
    char *id, *name;
    char *project; /* a real path */
    char *folder;  /* in the state folder; removed with the box */
    Json *record;  /* what box_save() stores */
    BoxState state;
    char *failure;
    const Backend *backend; /* NULL until the first build */
    Link *link;
    bool warm;         /* the last start continued from saved memory */
    Progress progress; /* goes to the box's log, and to the calls that wait for the box */

    WaitQueue held;          /* woken by box_hold() */
    TaskGroup active_tasks;  /* cancelled when the box stops; they go on while it is suspended */
    TaskGroup session_tasks; /* cancelled when the session with the helper ends */

    /* For daemon/box alone. */
    TaskLock lock, saving;
    TaskGroup operation;
    List watchers, node;
    unsigned references, holds, attached_session, accepting, forwarded, needs_force;
    int64_t last_used;
    bool stored, active, ready, gone, closing, checking, building;
    bool owes_up, up_failed; /* of the services' up() */
    bool in_up;              /* they are running now */
    void *slots[BOX_MAX_SERVICES];
};

/* The record. Pointers into it do not survive a wait: take a reference, or look again. */
Json *box_manifest(const Box *box);
/* A value of the manifest's settings by dotted path; read it with json_str(value, NULL) and the like. */
Json *box_setting(const Box *box, const char *path);
/* A service's own stored object, made if absent. It stays with the box whatever is restored. */
Json *box_section(Box *box, const char *name);
/* What describes the guest's disk, and so travels with snapshots and forks: an object for stored values, and
 * a folder for files (make it if absent). Replace such files by rename; never change one in place. */
Json *box_disk(Box *box);
char *box_disk_path(Box *box, const char *name);
char *box_path(const Box *box, const char *name);
/* Whether it belongs to one `run`, and is stored without waiting for the disk. */
bool box_throwaway(const Box *box);
int box_save(Box *box, Error **error);
/* A service's pointer for this box, NULL at first. */
void **box_slot(Box *box, const BoxService *service);
const char *box_state_name(BoxState state);

/* Finding boxes. */
#define BOX_PARAMS "project:s! box:s "
/* BOX_OR_DEFAULT makes only the box "default", so that a mistyped name is an error. */
typedef enum Lookup { BOX_EXISTING, BOX_OR_DEFAULT, BOX_OR_NEW } Lookup;
/* The box that a call's BOX_PARAMS name, which stays in memory until the call ends. "project" may be any
 * folder inside the project; *inside, if given, is set to its path relative to the root ("" for the root). */
Box *box_for_call(Call *call, Lookup lookup, char **inside, Error **error);
/* Keeps a box in memory until the call ends. */
void box_lend(Box *box, Call *call);
/* The root of the project that holds folder. */
char *project_find(const char *folder, char **inside, Error **error);
/* Whether a box with this id has a folder, even one that could not be loaded. */
bool box_id_taken(const char *id);
Box *box_find(const char *project, const char *name);
/* A box that is not yet stored, with one reference for the caller. */
Box *box_new(const char *project, const char *name, bool throwaway, Error **error);
/* Gives a box what config_build() made, or for a box without a flake just {"manifest": ...}. Takes over
 * built. */
int box_configure(Box *box, Json *built, Error **error);
Box *box_ref(Box *box);
void box_unref(Box **box);
#define AUTO_BOX __attribute__((cleanup(box_unref)))
/* Iterates from NULL to NULL. Do not wait in between. */
Box *box_next(Box *box);

/* The life cycle. call may be NULL; otherwise it sees the box's progress meanwhile. */
typedef int (*BoxOperation)(Box *box, void *argument, Error **error);
/* Runs an operation alone on the box. Once begun it outlasts the caller's cancellation; `stop` cancels it. */
int box_operate(Box *box, Call *call, BoxOperation operation, void *argument, Error **error);
/* Returns when the box can run commands: builds it if it never was, boots it or wakes it. */
int box_ready(Box *box, Call *call, Error **error);
/* The same, but a stopped box stays stopped, and a running one's hooks are not waited for. */
int box_wake(Box *box, Error **error);
int box_destroy(Box *box, Call *call, bool force, Error **error);
/* The first call that waits for the box's present operation, or NULL. Do not keep it over a wait. */
Call *box_caller(Box *box);
/* A box is not idle between these two. */
void box_hold(Box *box);
void box_unhold(Box *box);
/* Takes over a listener, and joins its connections to a port on the guest's loopback until `group` is
 * cancelled. */
void box_forward(Box *box, TaskGroup *group, int listener, int guest_port);
