/* The libvirt adapter. Every call runs on a worker. */
#include "daemon/vm/private.h"

#include "daemon/base/paths.h"
#include "proto/file.h"

#include <libvirt/libvirt.h>
#include <libvirt/virterror.h>
#include <libxml/parser.h>
#include <libxml/xpath.h>
#include <malloc.h>
#include <pthread.h>
#include <unistd.h>

/* The longest that libvirt appends to a session's folders to name a socket, whose path must fit 107 bytes. */
#define SESSION_SUFFIX "/libvirt/qemu/lib/domain-99999-agentbox-0123456789a/monitor.sock"

enum { PIVOT_TIMEOUT_MS = 60000, FORGET_TIMEOUT_MS = 10000 };

typedef struct Job {
    const char *doing; /* for "cannot ..." */
    int (*run)(struct Job *job);
    const char *box_id, *text;
    virConnectPtr connection;
    virDomainPtr domain;
    char *answer;
    bool absence_is_fine;
} Job;

static pthread_mutex_t opening = PTHREAD_MUTEX_INITIALIZER;
static virConnectPtr embedded;

static int virt_error(Error **error, const char *doing) {
    AUTO_FREE char *message = xstrdup(virGetLastErrorMessage());
    for (char *at = message; (at = strpbrk(at, "\r\n"));)
        *at = ' ';
    return error_set(error, "libvirt cannot %s: %s", doing, message);
}

static void stay_silent(UNUSED void *context, UNUSED virErrorPtr error) {
}

static void *event_thread(UNUSED void *argument) {
    while (virEventRunDefaultImpl() == 0)
        ;
    return NULL;
}

/* Root has no session, and neither has a user without a runtime folder or with paths too long for its
 * sockets. */
static bool session_usable(void) {
    const char *runtime = getenv("XDG_RUNTIME_DIR"), *config = getenv("XDG_CONFIG_HOME");
    size_t longest = config && *config ? strlen(config) : strlen(paths.home) + strlen("/.config");
    return geteuid() != 0 && runtime && access(runtime, W_OK) == 0 &&
           LARGER(longest, strlen(runtime)) + sizeof(SESSION_SUFFIX) <= 108;
}

/* The driver runs in this process, and stays open because it cannot be started twice. */
static virConnectPtr open_embedded(Error **error) {
    static bool events_run;
    AUTO_FREE char *root = strf("%s/libvirt", paths.run);
    AUTO_FREE char *folder = strf("%s/etc", root);
    AUTO_FREE char *path = strf("%s/qemu.conf", folder);
    AUTO_FREE char *uri = strf("qemu:///embed?root=%s", root);
    /* QEMU runs as ourselves, under its own seccomp filter, and libvirt leaves our files' owners alone. */
    AUTO_FREE char *settings =
        strf("user = \"+%u\"\ngroup = \"+%u\"\ndynamic_ownership = 0\nremember_owner = 0\n"
             "security_driver = \"none\"\nnamespaces = []\ncgroup_controllers = []\n"
             "stdio_handler = \"file\"\n",
             geteuid(), getegid());
    if (dir_make(folder, 0700, error) < 0 || file_write(path, settings, strlen(settings), 0600, error) < 0)
        return NULL;
    pthread_t thread;
    if (!events_run && virEventRegisterDefaultImpl() == 0 &&
        pthread_create(&thread, NULL, event_thread, NULL) == 0)
        events_run = pthread_detach(thread) == 0;
    virConnectPtr connection = virConnectOpen(uri);
    if (!connection)
        virt_error(error, "start its QEMU driver (see `agentbox doctor`)");
    return connection;
}

/* A daemon's connection is closed after each job, because its keep-alive messages would wake us every few
 * seconds. */
static virConnectPtr open_connection(Error **error) {
    const char *chosen = getenv("AGENTBOX_LIBVIRT_URI");
    const char *uri = chosen && *chosen ? chosen : session_usable() ? "qemu:///session" : NULL;
    pthread_mutex_lock(&opening);
    virInitialize();
    virSetErrorFunc(NULL, stay_silent);
    if (!uri && !embedded)
        embedded = open_embedded(error);
    virConnectPtr connection = uri ? virConnectOpen(uri) : embedded;
    pthread_mutex_unlock(&opening);
    if (uri && !connection)
        virt_error(error, "be reached (see `agentbox doctor`)");
    if (!uri && connection)
        virConnectRef(connection);
    return connection;
}

static int job_work(void *argument, Error **error) {
    Job *job = argument;
    job->connection = open_connection(error);
    if (!job->connection)
        return -1;
    AUTO_FREE char *name = job->box_id ? domain_name(job->box_id) : NULL;
    job->domain = name ? virDomainLookupByName(job->connection, name) : NULL;
    int status = name && !job->domain ? -1 : job->run(job);
    int code = virGetLastErrorCode();
    if (status < 0 && job->absence_is_fine &&
        (code == VIR_ERR_NO_DOMAIN || code == VIR_ERR_OPERATION_INVALID))
        status = 0;
    if (status < 0)
        virt_error(error, job->doing);
    if (job->domain)
        virDomainFree(job->domain);
    virConnectClose(job->connection);
    return status;
}

static int perform(Job job, Error **error) {
    return task_offload(job_work, &job, error);
}

static char *live_attribute(virDomainPtr domain, const char *query) {
    AUTO_FREE char *text = virDomainGetXMLDesc(domain, 0);
    xmlDoc *live =
        text ? xmlReadDoc((const xmlChar *)text, NULL, NULL, XML_PARSE_NONET | XML_PARSE_HUGE) : NULL;
    if (!live)
        return NULL;
    xmlXPathContext *context = xmlXPathNewContext(live);
    xmlXPathObject *found = xmlXPathEval((const xmlChar *)query, context);
    char *value = found ? xstrdup((const char *)found->stringval) : NULL;
    xmlXPathFreeObject(found);
    xmlXPathFreeContext(context);
    xmlFreeDoc(live);
    return value;
}

static int create(Job *job) {
    /* libvirt keeps a domain's name for a moment after its QEMU has ended, even once a lookup no longer finds
     * it. By the code, since its daemon translates the message. */
    int64_t deadline = deadline_in(FORGET_TIMEOUT_MS);
    while (!(job->domain = virDomainCreateXML(job->connection, job->text, VIR_DOMAIN_START_PAUSED)) &&
           virGetLastErrorCode() == VIR_ERR_OPERATION_FAILED && time_left(deadline))
        usleep(10000);
    job->answer = job->domain ? live_attribute(job->domain, "string(/domain/os/type/@machine)") : NULL;
    malloc_trim(0); /* the embedded driver has parsed megabytes of QEMU's capabilities */
    return job->answer ? 0 : -1;
}

int virt_create(const char *xml, char **machine_type, Error **error) {
    Job job = {.doing = "start the VM", .run = create, .text = xml};
    int status = task_offload(job_work, &job, error);
    *machine_type = job.answer;
    return status;
}

static int describe_domain(Job *job) {
    job->answer = virDomainGetXMLDesc(job->domain, 0);
    return job->answer ? 0 : -1;
}

char *virt_live_xml(const char *box_id, Error **error) {
    Job job = {"describe the VM", describe_domain, box_id};
    task_offload(job_work, &job, error);
    return job.answer;
}

static int do_nothing(UNUSED Job *job) {
    return 0;
}

int virt_attend(Error **error) {
    return perform((Job){"be reached", do_nothing}, error);
}

static int pause_domain(Job *job) {
    return virDomainSuspend(job->domain);
}

int virt_pause(const char *box_id, Error **error) {
    return perform((Job){"pause the VM", pause_domain, box_id}, error);
}

static int resume_domain(Job *job) {
    int state = 0;
    if (virDomainGetState(job->domain, &state, NULL, 0) < 0)
        return -1;
    return state == VIR_DOMAIN_RUNNING ? 0 : virDomainResume(job->domain) < 0 ? -1 : 1;
}

int virt_resume(const char *box_id, Error **error) {
    return perform((Job){"resume the VM", resume_domain, box_id}, error);
}

static int destroy_domain(Job *job) {
    return virDomainDestroyFlags(job->domain, VIR_DOMAIN_DESTROY_REMOVE_LOGS);
}

int virt_destroy(const char *box_id, Error **error) {
    return perform((Job){"end the VM", destroy_domain, box_id, .absence_is_fine = true}, error);
}

/* Frees the description. */
static int take_snapshot(Job *job, xmlNode *description, unsigned flags) {
    AUTO_FREE char *xml = xml_finish(description);
    virDomainSnapshotPtr made =
        virDomainSnapshotCreateXML(job->domain, xml, flags | VIR_DOMAIN_SNAPSHOT_CREATE_NO_METADATA);
    return made ? virDomainSnapshotFree(made) : -1;
}

static int switch_layer(Job *job) {
    xmlNode *description = xml_begin("domainsnapshot");
    xmlNode *disk =
        XML_ADD(XML_TEXT(description, "disks", NULL), "disk", "name", "vda", "snapshot", "external");
    XML_ADD(disk, "driver", "type", "qcow2");
    XML_ADD(disk, "source", "file", job->text);
    return take_snapshot(job, description,
                         VIR_DOMAIN_SNAPSHOT_CREATE_DISK_ONLY | VIR_DOMAIN_SNAPSHOT_CREATE_REUSE_EXT |
                             VIR_DOMAIN_SNAPSHOT_CREATE_ATOMIC);
}

int virt_switch_layer(const char *box_id, const char *path, Error **error) {
    return perform((Job){"freeze the VM's disk", switch_layer, box_id, path}, error);
}

static int save_memory(Job *job) {
    xmlNode *description = xml_begin("domainsnapshot");
    XML_TEXT(description, "name", MEMORY_TAG);
    XML_ADD(description, "memory", "snapshot", "internal");
    return take_snapshot(job, description, 0);
}

int virt_save_memory(const char *box_id, Error **error) {
    return perform((Job){"save the VM's memory", save_memory, box_id}, error);
}

/* The file holds no disk data, so committing it to the layer below only changes which of the two is written.
 */
static int leave_memory(Job *job) {
    AUTO_FREE char *top = live_attribute(job->domain, "string(/domain/devices/disk[1]/source/@file)");
    if (!top || !str_ends(top, MEMORY_ENDING))
        return top ? 0 : -1;
    virDomainBlockJobInfo left_by_a_crash;
    if (virDomainGetBlockJobInfo(job->domain, "vda", &left_by_a_crash, 0) == 0 &&
        virDomainBlockCommit(job->domain, "vda", NULL, NULL, 0,
                             VIR_DOMAIN_BLOCK_COMMIT_ACTIVE | VIR_DOMAIN_BLOCK_COMMIT_SHALLOW) < 0)
        return -1;
    int64_t deadline = deadline_in(PIVOT_TIMEOUT_MS);
    while (virDomainBlockJobAbort(job->domain, "vda", VIR_DOMAIN_BLOCK_JOB_ABORT_PIVOT) < 0) {
        if (virGetLastErrorCode() != VIR_ERR_BLOCK_COPY_ACTIVE || !time_left(deadline))
            return -1;
        usleep(1000);
    }
    return 0;
}

int virt_leave_memory(const char *box_id, Error **error) {
    return perform((Job){"return the VM to its disk", leave_memory, box_id}, error);
}

static char *version_text(unsigned long version) {
    return strf("%lu.%lu.%lu", version / 1000000, version / 1000 % 1000, version % 1000);
}

static int describe_work(void *description, Error **error) {
    virConnectPtr connection = open_connection(error);
    unsigned long library = 0, qemu = 0;
    if (!connection)
        return -1;
    int status =
        virConnectGetLibVersion(connection, &library) < 0 || virConnectGetVersion(connection, &qemu) < 0
            ? virt_error(error, "find QEMU")
            : 0;
    AUTO_FREE char *uri = virConnectGetURI(connection);
    AUTO_FREE char *library_text = version_text(library);
    AUTO_FREE char *qemu_text = version_text(qemu);
    json_set_str(description, "uri", uri);
    json_set_str(description, "libvirt", library_text);
    json_set_str(description, "qemu", qemu ? qemu_text : NULL);
    virConnectClose(connection);
    return status;
}

int virt_describe(Json *description, Error **error) {
    return task_offload(describe_work, description, error);
}
