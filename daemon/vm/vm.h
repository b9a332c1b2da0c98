/* What others may use of the VM backend. */
#pragma once

#include "daemon/box/box.h"

#include <libxml/tree.h>

/* Why KVM cannot be used here, or NULL if it works. */
const char *vm_kvm_problem(void);
#define KVM_FORBIDDEN "you may not open /dev/kvm"
/* Connects to libvirt, and sets "uri", "libvirt" and "qemu" (versions as text). For tasks. */
int virt_describe(Json *description, Error **error);
/* The pid of the box's QEMU, or 0. */
pid_t vm_pid(const char *box_id);

/* Adds to a box's domain before each launch. Saved memory loads only into the devices that it was saved with.
 */
typedef struct VmExtension {
    int (*extend)(Box *box, xmlNode *domain, xmlNode *devices, Error **error);
    /* Optional: QEMU has been started, as this process. */
    void (*started)(Box *box, pid_t pid);
} VmExtension;

#define VM_EXTENSION(id) TABLE_ROW(vm_extensions, VmExtension, id)

/* Appends an element with optional text, and attributes as pairs of name and value. All of it stays text. */
xmlNode *xml_add_element(xmlNode *parent, const char *name, const char *text, const char *const *attributes);
#define XML_ADD(parent, name, ...)                                                                           \
    xml_add_element((parent), (name), NULL, (const char *const[]){__VA_ARGS__, NULL})
#define XML_TEXT(parent, name, text) xml_add_element((parent), (name), (text), NULL)
