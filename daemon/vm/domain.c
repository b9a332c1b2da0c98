/* A box's libvirt domain. It has no network card, display or USB: the guest's only ways out are the helper's
 * port and the console. */
#include "daemon/vm/private.h"

#include "daemon/base/paths.h"
#include "daemon/box/store.h"

#include <sys/utsname.h>

TABLE_DECLARE(vm_extensions, VmExtension);

typedef struct Architecture {
    const char *name, *machine_type, *emulated_cpu;
    void (*add_features)(xmlNode *features, bool kvm);
} Architecture;

static void x86_features(xmlNode *features, UNUSED bool kvm) {
    XML_TEXT(features, "acpi", NULL);
}

/* No ACPI, which needs UEFI firmware here: the device tree serves instead. Under KVM libvirt picks the host's
 * interrupt controller, and otherwise one that takes only 8 cores. */
static void arm_features(xmlNode *features, bool kvm) {
    if (!kvm)
        XML_ADD(features, "gic", "version", "3");
}

static const Architecture architectures[] = {
    {"x86_64", "q35", "Nehalem", x86_features},
    {"aarch64", "virt", "cortex-a57", arm_features},
};

#define QEMU_NAMESPACE "http://libvirt.org/schemas/domain/qemu/1.0"
#define XML(text) ((const xmlChar *)(text))

char *domain_name(const char *box_id) {
    return strf("agentbox-%s", box_id);
}

char *domain_file(const char *box_id, const char *kind) {
    return strf("%s/%s.%s", paths.run, box_id, kind);
}

xmlNode *xml_begin(const char *name) {
    xmlDoc *document = xmlNewDoc(XML("1.0"));
    xmlDocSetRootElement(document, xmlNewDocNode(document, NULL, XML(name), NULL));
    return xmlDocGetRootElement(document);
}

xmlNode *xml_add_element(xmlNode *parent, const char *name, const char *text, const char *const *attributes) {
    xmlNode *element = xmlNewTextChild(parent, NULL, XML(name), XML(text));
    for (; attributes && attributes[0]; attributes += 2)
        xmlSetProp(element, XML(attributes[0]), XML(attributes[1]));
    return element;
}

char *xml_finish(xmlNode *root) {
    xmlChar *printed = NULL;
    xmlDocDumpFormatMemoryEnc(root->doc, &printed, &(int){0}, "UTF-8", 1);
    char *text = xstrdup((const char *)printed);
    xmlFree(printed);
    xmlFreeDoc(root->doc);
    return text;
}

static xmlNode *add_in_namespace(xmlNode *parent, const char *uri, const char *prefix, const char *name) {
    xmlNode *element = XML_TEXT(parent, name, NULL);
    xmlSetNs(element, xmlNewNs(element, XML(uri), XML(prefix)));
    return element;
}

static void add_number(xmlNode *parent, const char *name, int64_t value, const char *unit) {
    AUTO_FREE char *text = strf("%lld", (long long)value);
    xml_add_element(parent, name, text, (const char *[]){unit ? "unit" : NULL, unit, NULL});
}

/* Nix's files have absolute paths; ours are names in the store. */
static char *file_of(Json *machine, const char *key) {
    const char *name = json_str(machine, key);
    return !name || *name == '/' ? xstrdup(name) : store_path(name);
}

/* On the root bus: libvirt would give each device a bridge, which the guest is slow to probe. */
static void place(xmlNode *device, const char *slot) {
    XML_ADD(device, "address", "type", "pci", "domain", "0", "bus", "0", "slot", slot, "function", "0");
}

static xmlNode *add_disk(xmlNode *devices, const char *path, const char *target, const char *serial,
                         const char *slot) {
    bool writable = streq(serial, "root");
    xmlNode *disk = XML_ADD(devices, "disk", "type", "file", "device", "disk");
    XML_ADD(disk, "driver", "name", "qemu", "type", writable ? "qcow2" : "raw", writable ? "discard" : NULL,
            "unmap");
    XML_ADD(disk, "source", "file", path);
    XML_ADD(disk, "target", "dev", target, "bus", "virtio");
    XML_TEXT(disk, "serial", serial);
    if (!writable)
        XML_TEXT(disk, "readonly", NULL);
    place(disk, slot);
    return disk;
}

static xmlNode *add_socket(xmlNode *devices, const char *device, const Box *box, const char *kind) {
    AUTO_FREE char *path = domain_file(box->id, kind);
    xmlNode *element = XML_ADD(devices, device, "type", "unix");
    XML_ADD(element, "source", "mode", "bind", "path", path);
    return element;
}

static xmlNode *add_devices(xmlNode *domain, Box *box, Json *machine) {
    xmlNode *devices = XML_TEXT(domain, "devices", NULL);
    AUTO_FREE char *top = store_path(disk_top(box_disk(box)));
    AUTO_FREE char *helper = file_of(machine, "helper");
    AUTO_FREE char *store = file_of(machine, "storeImage");
    AUTO_FREE char *memory = file_of(box_disk(box), "memory");
    xmlNode *root = add_disk(devices, memory ? memory : top, "vda", "root", "3");
    if (memory) {
        xmlNode *below = XML_ADD(root, "backingStore", "type", "file");
        XML_ADD(below, "format", "type", "qcow2");
        XML_ADD(below, "source", "file", top);
    }
    add_disk(devices, helper, "vdb", "agentbox", "4");
    if (store)
        add_disk(devices, store, "vdc", "store", "5");
    AUTO_FREE char *bulk = domain_file(box->id, "bulk");
    if (json_flag(machine, "bulkDisk"))
        add_disk(devices, bulk, store ? "vdd" : "vdc", "bulk", "9");

    XML_ADD(devices, "controller", "type", "usb", "model", "none");
    place(XML_ADD(devices, "controller", "type", "virtio-serial", "index", "0", "ports", "2"), "6");
    add_socket(devices, "serial", box, "console");
    XML_ADD(add_socket(devices, "channel", box, "link"), "target", "type", "virtio", "name",
            "org.agentbox.0");

    xmlNode *random = XML_ADD(devices, "rng", "model", "virtio");
    xml_add_element(random, "backend", "/dev/urandom", (const char *[]){"model", "random", NULL});
    place(random, "7");
    place(XML_ADD(devices, "memballoon", "model", "virtio", "freePageReporting", "on"), "8");
    return devices;
}

static void add_system(xmlNode *domain, const Architecture *architecture, Json *machine) {
    const char *type = json_str(machine, "type") ? json_str(machine, "type") : architecture->machine_type;
    AUTO_FREE char *kernel = file_of(machine, "kernel");
    AUTO_FREE char *initrd = file_of(machine, "initrd");
    add_number(domain, "memory", json_int(machine, "memoryMiB", 0), "MiB");
    add_number(domain, "vcpu", json_int(machine, "cores", 0), NULL);
    xmlNode *os = XML_TEXT(domain, "os", NULL);
    xml_add_element(os, "type", "hvm", (const char *[]){"arch", architecture->name, "machine", type, NULL});
    XML_TEXT(os, "kernel", kernel);
    XML_TEXT(os, "initrd", initrd);
    XML_TEXT(os, "cmdline", json_str(machine, "cmdline"));
    bool kvm = streq(json_str(machine, "accel"), "kvm");
    architecture->add_features(XML_TEXT(domain, "features", NULL), kvm);
    if (kvm)
        XML_ADD(domain, "cpu", "mode", "host-passthrough");
    else
        XML_TEXT(XML_ADD(domain, "cpu", "mode", "custom", "check", "none"), "model",
                 architecture->emulated_cpu);
    XML_ADD(domain, "clock", "offset", "utc");
    XML_TEXT(domain, "on_reboot", "destroy");
}

static void add_option(xmlNode *line, const char *name, const char *value) {
    XML_ADD(line, "arg", "value", name);
    XML_ADD(line, "arg", "value", value);
}

/* libvirt's own element for this would put the file in /dev/shm, where other users could read it. */
static void add_bulk_memory(xmlNode *line, Box *box) {
    AUTO_FREE char *path = domain_file(box->id, "bulk");
    AUTO_JSON Json *object = JSON_OBJECT("qom-type", "memory-backend-file", "id", "bulk", "mem-path", path);
    json_set_int(object, "size", MUX_BULK_HALF);
    json_set_bool(object, "share", true);
    add_option(line, "-object", json_text(object));
    add_option(line, "-device", "ivshmem-plain,memdev=bulk,master=on,bus=pcie.0,addr=0xa");
}

static void add_arguments(xmlNode *domain, Box *box) {
    AUTO_FREE char *pid = domain_file(box->id, "pid");
    xmlNode *line = add_in_namespace(domain, QEMU_NAMESPACE, "qemu", "commandline");
    add_option(line, "-pidfile", pid);
    /* libvirt restores memory only into the domain that it came from; QEMU itself has no such rule. */
    if (json_get(box_disk(box), "memory"))
        add_option(line, "-loadvm", MEMORY_TAG);
    if (json_flag(box_disk(box), "machine.bulkMemory"))
        add_bulk_memory(line, box);
}

/* With this capability libvirt asks a new QEMU about some 300 CPU features one by one, which takes longer
 * than loading the memory. Without, it asks once. The answer only serves migration, which a box never does.
 */
static void spare_cpu_queries(xmlNode *domain) {
    XML_ADD(add_in_namespace(domain, QEMU_NAMESPACE, "qemu", "capabilities"), "del", "capability",
            "cpu-unavailable-features");
}

static const Architecture *find_architecture(const char *name, Error **error) {
    for (size_t i = 0; i < COUNT(architectures); i++)
        if (streq(architectures[i].name, name))
            return &architectures[i];
    error_set(error, "VMs run on x86_64 and aarch64 hosts only, and this one is %s", name);
    return NULL;
}

char *domain_xml_for(Box *box, const char *architecture_name, Error **error) {
    const Architecture *architecture = find_architecture(architecture_name, error);
    if (!architecture)
        return NULL;
    Json *machine = json_get(box_disk(box), "machine");
    AUTO_FREE char *name = domain_name(box->id);
    xmlNode *domain = xml_begin("domain");
    xmlSetProp(domain, XML("type"), XML(streq(json_str(machine, "accel"), "kvm") ? "kvm" : "qemu"));
    XML_TEXT(domain, "name", name);
    xmlNode *owner = add_in_namespace(XML_TEXT(domain, "metadata", NULL), VM_METADATA_URI, "agentbox", "box");
    XML_TEXT(owner, "owner", paths.owner);
    XML_TEXT(owner, "id", box->id);
    add_system(domain, architecture, machine);
    xmlNode *devices = add_devices(domain, box, machine);
    add_arguments(domain, box);
    spare_cpu_queries(domain);
    int status = 0;
    TABLE_FOREACH (extension, vm_extensions)
        if (status == 0 && (*extension)->extend)
            status = (*extension)->extend(box, domain, devices, error);
    AUTO_FREE char *xml = xml_finish(domain);
    return status < 0 ? NULL : TAKE(xml);
}

char *domain_xml(Box *box, Error **error) {
    struct utsname host;
    uname(&host);
    return domain_xml_for(box, host.machine, error);
}
