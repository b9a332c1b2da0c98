/* The VM backend. Domains are transient: libvirt keeps nothing of a box that is not running. */
#include "daemon/vm/private.h"

#include "daemon/base/io.h"
#include "daemon/base/paths.h"
#include "daemon/box/store.h"
#include "proto/file.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <sys/syscall.h>
#include <unistd.h>

TABLE_DECLARE(vm_extensions, VmExtension);

static const char *const run_files[] = {"link", "console", "bulk", "paused", "pid"};

/* QEMU holds a lock on its pid file, so the answer is never a pid that has passed to another process. */
pid_t vm_pid(const char *box_id) {
    AUTO_FREE char *path = domain_file(box_id, "pid");
    return file_lock_holder(path);
}

int vm_end(const char *id, Error **error) {
    pid_t pid = vm_pid(id);
    AUTO_CLOSE int process = pid ? (int)syscall(SYS_pidfd_open, pid, 0) : -1;
    AUTO_FREE char *link = domain_file(id, "link");
    AUTO_FREE char *paused = domain_file(id, "paused");
    AUTO_ERROR Error *cause = NULL;
    if (pid || file_exists(link) || file_exists(paused))
        virt_destroy(id, &cause);
    /* libvirt may have lost track of it, with its run folder or its daemon. */
    if (process >= 0 && vm_pid(id) == pid)
        syscall(SYS_pidfd_send_signal, process, SIGKILL, NULL, 0);
    if (process >= 0 && task_wait_fd(process, POLLIN, 30000) < 0)
        return cause ? error_move(error, &cause) : error_set(error, "QEMU (pid %d) does not end", pid);
    for (size_t i = 0; i < COUNT(run_files); i++) {
        AUTO_FREE char *path = domain_file(id, run_files[i]);
        unlink(path);
    }
    return 0;
}

static int vm_kill(Box *box, Error **error) {
    return vm_end(box->id, error);
}

static int make_disk(Box *box, Error **error) {
    AUTO_JSON Json *disk = json_object_new_object();
    const char *base = json_str(box_disk(box), "image.qcow2");
    json_set(disk, "layers", JSON_ARRAY(base));
    json_share(disk, box_disk(box), "sizeMiB");
    if (disk_add_layer(disk, error) < 0)
        return -1;
    json_set_bool(disk, "pristine", true);
    json_merge(box_disk(box), disk);
    return 0;
}

static int vm_prepare(Box *box, Error **error) {
    bool fresh = !disk_top(box_disk(box));
    json_object_object_del(box_disk(box), "pristine");
    if (json_get(box_disk(box), "memory"))
        return 0;
    if (fresh) {
        json_object_object_del(box_disk(box), "sizeMiB");
        json_set_int(box_disk(box), "sizeMiB", machine_disk_size(box));
    }
    if (vm_end(box->id, error) < 0 ||
        (fresh && streq(json_str(box_manifest(box), "guest"), "debian") && disk_use_image(box, error) < 0))
        return -1;
    AUTO_FREE char *store = store_path("");
    Json *machine = dir_make(store, 0700, error) < 0 ? NULL : machine_plan(box, error);
    if (!machine)
        return -1;
    json_set(box_disk(box), "machine", machine);
    if (!fresh)
        return disk_maintain(box, error);
    return template_use(box) ? 0 : make_disk(box, error);
}

static int connect_sockets(Box *box, Error **error) {
    AUTO_FREE char *link = domain_file(box->id, "link");
    AUTO_FREE char *console = domain_file(box->id, "console");
    AUTO_CLOSE int stream = socket_connect(link, error);
    int lines = stream < 0 ? -1 : socket_connect(console, error);
    if (lines < 0)
        return -1;
    console_follow(box, lines);
    return fd_take(&stream);
}

static int make_bulk_file(Box *box, Error **error) {
    AUTO_FREE char *path = domain_file(box->id, "bulk");
    AUTO_CLOSE int fd = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    /* Allocated now, because QEMU maps it and would die of a full disk later. */
    return fd < 0 || (errno = posix_fallocate(fd, 0, 2 * MUX_BULK_HALF))
               ? error_errno(error, "cannot make %s", path)
               : 0;
}

static int vm_open_bulk(Box *box) {
    AUTO_FREE char *path = domain_file(box->id, "bulk");
    return open(path, O_RDWR | O_CLOEXEC);
}

static void announce(Box *box) {
    Json *machine = json_get(box_disk(box), "machine");
    const char *accel = json_str(machine, "accel"), *problem = streq(accel, "tcg") ? vm_kvm_problem() : NULL;
    if (json_get(box_disk(box), "memory"))
        progress_step(&box->progress, "Starting from saved memory (%s)", accel);
    else
        progress_step(&box->progress, "Booting (cores: %d, memory: %d MiB, %s%s%s)",
                      (int)json_int(machine, "cores", 0), (int)json_int(machine, "memoryMiB", 0), accel,
                      problem ? ", emulated because " : "", problem ? problem : "");
}

/* Only QEMU's own refusal of the saved state counts: any other failure may pass, and must not cost the
 * memory. */
static bool blames_memory(const char *message) {
    static const char *const signs[] = {"snapshot",    "Snapshot", "VM state",   "vmstate",
                                        "migration",   "load",     "qcow2",      "machine type",
                                        "domain type", "/dev/kvm", MEMORY_ENDING};
    static const char *const passing[] = {"\" lock", "Permission denied", "Too many open files",
                                          "No space left", "annot allocate"};
    for (size_t i = 0; i < COUNT(passing); i++)
        if (strstr(message, passing[i]))
            return false;
    for (size_t i = 0; i < COUNT(signs); i++)
        if (strstr(message, signs[i]))
            return true;
    return false;
}

static bool drop_template(Box *box) {
    /* Any other memory was saved after the box's set-up. */
    bool from_template = streq(json_str(box->record, "arrival"), "booted");
    if (from_template)
        template_discard(box);
    return from_template;
}

static int give_up_memory(Box *box, const Error *cause, Error **error) {
    drop_template(box);
    json_object_object_del(box_disk(box), "memory");
    store_want_sweep();
    return error_kind(error, "memory", "%s", cause->message);
}

static int vm_start(Box *box, Error **error) {
    announce(box);
    AUTO_FREE char *xml = vm_end(box->id, error) < 0 ? NULL : domain_xml(box, error);
    AUTO_FREE char *type = NULL;
    AUTO_ERROR Error *cause = NULL;
    if (!xml || vm_mark_paused(box, error) < 0 || make_bulk_file(box, error) < 0)
        return -1;
    if (virt_create(xml, &type, &cause) < 0)
        return json_get(box_disk(box), "memory") && blames_memory(cause->message)
                   ? give_up_memory(box, cause, error)
                   : error_move(error, &cause);
    json_set_str(json_get(box_disk(box), "machine"), "type", type);
    TABLE_FOREACH (extension, vm_extensions)
        if ((*extension)->started)
            (*extension)->started(box, vm_pid(box->id));
    /* It starts paused so that the console is heard from its first line. */
    AUTO_CLOSE int stream = connect_sockets(box, error);
    return stream < 0 || vm_resume(box, error) < 0 ? -1 : fd_take(&stream);
}

static void attend_task(UNUSED void *argument) {
    AUTO_ERROR Error *error = NULL;
    if (virt_attend(&error) < 0)
        daemon_log(LOG_WARNING, NULL, "%s", error->message);
}

static int vm_reconnect(Box *box) {
    AUTO_FREE char *marker = domain_file(box->id, "paused");
    AUTO_ERROR Error *error = NULL;
    /* A VM that was being started or suspended has nothing that its record lacks. */
    bool midway = file_exists(marker);
    if (!vm_pid(box->id) || (midway && json_get(box_disk(box), "memory")) ||
        (midway && vm_recover(box, &error) < 0)) {
        vm_end(box->id, NULL);
        return -1;
    }
    task_spawn(NULL, attend_task, NULL);
    return connect_sockets(box, NULL);
}

static void vm_status(Box *box, Json *status) {
    Json *disk = json_get(box->record, "disk");
    if (!disk_top(disk))
        return;
    AUTO_FREE char *top = store_path(disk_top(disk));
    json_set_str(status, "disk", top);
    json_share(status, json_get(disk, "machine"), "accel");
    json_share(status, json_get(disk, "machine"), "cores");
    json_share(status, json_get(disk, "machine"), "memoryMiB");

    pid_t pid = vm_pid(box->id);
    AUTO_FREE char *path = strf("/proc/%d/statm", pid);
    AUTO_BUF Buf pages = {0};
    const char *resident =
        pid && file_read(path, KIB, &pages, NULL) == 0 ? strchr(buf_text(&pages), ' ') : NULL;
    json_set_int(status, "memoryBytes", resident ? strtoll(resident, NULL, 10) * sysconf(_SC_PAGESIZE) : 0);
    json_set(status, "pid", pid ? json_object_new_int(pid) : NULL);
}

BOX_BACKEND(vm_backend) = {
    .name = "vm",
    .prepare = vm_prepare,
    .start = vm_start,
    .drop_template = drop_template,
    .booted = template_save,
    .reconnect = vm_reconnect,
    .open_bulk = vm_open_bulk,
    .kill = vm_kill,
    .explain = console_explain,
    .status = vm_status,
    .clean = vm_clean,
    .capture = vm_capture,
    .derive = vm_derive,
    .suspend = vm_suspend,
};
