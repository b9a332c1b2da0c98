/* A VM's mounts as devices: virtiofs where a fit virtiofsd exists, else QEMU's own 9p server.
 *
 * Either server runs under agentbox-confine, where the host's user has the ids of the box's user and no
 * privilege. So it shows the right owner, and cannot make a file that belongs to anyone else. */
#include "daemon/mounts/binds.h"

#include "daemon/base/paths.h"
#include "daemon/base/process.h"
#include "daemon/mounts/mounts.h"
#include "daemon/mounts/virtiofsd.h"
#include "daemon/vm/vm.h"
#include "proto/file.h"
#include "proto/text.h"

#include <sys/stat.h>
#include <sys/utsname.h>

enum { FIRST_SLOT = 0x10 };

#define PLAN_VARIABLE "AGENTBOX_CONFINE_PLAN"

static xmlNode *child_named(xmlNode *parent, const char *name) {
    xmlNode *child = xmlFirstElementChild(parent);
    while (child && !streq((const char *)child->name, name))
        child = xmlNextElementSibling(child);
    return child;
}

/* libvirt probes each emulator once and remembers it by path, so all boxes share a script, whose name changes
 * with QEMU. */
static char *write_emulator(Error **error) {
    struct utsname system;
    struct stat status;
    uname(&system);
    AUTO_FREE char *name = strf("qemu-system-%s", system.machine);
    AUTO_FREE char *qemu = program_find(name);
    if (!qemu || stat(qemu, &status) < 0) {
        error_format(error, NULL, 0, "a VM with mounts needs %s on PATH", name);
        return NULL;
    }
    AUTO_FREE char *confine = confine_program();
    AUTO_FREE char *qemu_word = text_shell_word(qemu);
    AUTO_FREE char *confine_word = text_shell_word(confine);
    AUTO_FREE char *script = strf("#!/bin/sh\n# For the QEMU of %llu.%lld\n"
                                  "[ -n \"$" PLAN_VARIABLE "\" ] || exec %s \"$@\"\n"
                                  "exec %s \"$" PLAN_VARIABLE "\" %s \"$@\"\n",
                                  (unsigned long long)status.st_ino, (long long)status.st_ctime, qemu_word,
                                  confine_word, qemu_word);
    AUTO_FREE char *hash = sha256_hex(script, strlen(script));
    AUTO_FREE char *folder = strf("%s/emulators", paths.state);
    AUTO_FREE char *path = strf("%s/%s-%.12s", folder, name, hash);
    AUTO_BUF Buf present = {0};
    if ((file_read(path, MIB, &present, NULL) < 0 || !streq(buf_text(&present), script)) &&
        (dir_make(folder, 0700, error) < 0 || file_write(path, script, strlen(script), 0700, error) < 0))
        return NULL;
    return TAKE(path);
}

static int confine_qemu(xmlNode *domain, xmlNode *devices, const char *plan, Error **error) {
    AUTO_FREE char *emulator = write_emulator(error);
    xmlNode *line = child_named(domain, "commandline");
    if (!emulator)
        return -1;
    if (!line || child_named(devices, "emulator"))
        return error_set(error, "this domain's QEMU cannot be confined");
    XML_TEXT(devices, "emulator", emulator);
    XML_ADD(line, "env", "name", PLAN_VARIABLE, "value", plan);
    return 0;
}

static int probe_confinement(Error **error) {
    AUTO_FREE char *program = confine_program();
    AUTO_BUF Buf cause = {0};
    int status = command_run(&(Command){.argv = ARGV(program), .errors = &cause}, error);
    const char *text = buf_text(&cause);
    return status <= 0 ? status : error_set(error, "%.*s", (int)strcspn(text, "\n"), text);
}

/* Leaves *path NULL on a host without user namespaces if no bind is writable: QEMU itself enforces that, and
 * only the owners that the box sees differ. */
static int make_plan(Box *box, const Binds *binds, char **path, Error **error) {
    AUTO_ERROR Error *cause = NULL;
    if (probe_confinement(&cause) < 0)
        return binds_writable(binds) || task_cancelled() ? error_move(error, &cause) : 0;
    AUTO_JSON Json *plan = json_object_new_object();
    json_set(plan, "guards", json_object_get(binds->guards));
    json_set_int(plan, "uid", GUEST_USER_ID);
    json_set_int(plan, "gid", GUEST_USER_ID);
    *path = confine_plan(box, plan, error);
    return *path ? 0 : -1;
}

static xmlNode *add_9p(xmlNode *devices, const Bind *bind) {
    /* "squash" makes plain files of the server's user, where "mapped" would hide modes and links in xattrs.
     */
    xmlNode *device =
        XML_ADD(devices, "filesystem", "type", "mount", "accessmode", "squash", "multidevs", "remap");
    XML_ADD(device, "source", "dir", bind->host);
    if (!bind->writable)
        XML_TEXT(device, "readonly", NULL);
    return device;
}

static xmlNode *add_virtiofs(xmlNode *devices, const char *socket) {
    xmlNode *device = XML_ADD(devices, "filesystem", "type", "mount");
    XML_ADD(device, "driver", "type", "virtiofs", "queue", "1024");
    XML_ADD(device, "source", "socket", socket);
    return device;
}

static int extend(Box *box, xmlNode *domain, xmlNode *devices, Error **error) {
    AUTO_BINDS Binds binds = {0};
    AUTO_FREE char *plan = NULL;
    virtiofsd_end_all(box);
    if (binds_plan(box, &binds, error) < 0)
        return -1;
    json_set_bool(box_disk(box), "shared", binds.count);
    if (!binds.count)
        return 0;
    if (make_plan(box, &binds, &plan, error) < 0)
        return -1;
    AUTO_FREE char *virtiofsd = plan ? virtiofsd_find() : NULL;
    for (size_t i = 0; i < binds.count; i++) {
        AUTO_FREE char *tag = strf("agentbox%zu", i);
        AUTO_FREE char *slot = strf("%zu", FIRST_SLOT + i);
        AUTO_FREE char *socket = NULL;
        if (virtiofsd && !(socket = virtiofsd_start(box, virtiofsd, plan, &binds.items[i], error)))
            return -1;
        xmlNode *device = socket ? add_virtiofs(devices, socket) : add_9p(devices, &binds.items[i]);
        XML_ADD(device, "target", "dir", tag);
        XML_ADD(device, "address", "type", "pci", "domain", "0", "bus", "0", "slot", slot, "function", "0");
        Json *item = json_object_array_get_idx(json_get(box_section(box, MOUNTS_SECTION), "list"), i);
        json_set_str(item, "type", socket ? "virtiofs" : "9p");
        json_set_str(item, "tag", tag);
    }
    if (virtiofsd) {
        xmlNode *memory = XML_TEXT(domain, "memoryBacking", NULL);
        XML_ADD(memory, "source", "type", "memfd");
        XML_ADD(memory, "access", "mode", "shared");
    } else if (plan && confine_qemu(domain, devices, plan, error) < 0) {
        return -1;
    }
    /* A new daemon must know of the mounts that it finds. */
    return box_save(box, error);
}

VM_EXTENSION(mounts_extension) = {.extend = extend};
