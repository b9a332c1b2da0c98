/* What the VM backend's files know of each other.
 *
 * box_disk() holds, as names in the store:
 *   layers    the qcow2 chain, base first. Only the last is written; in a captured disk none is.
 *   sizeMiB
 *   image     a Debian disk's kernel, initrd and cmdline. They stay for life: their modules are on it.
 *   machine   the hardware of the last cold boot. Saved memory fits this machine alone.
 *   pristine  set by the start that made the disk, and cleared by any other: it may become a template.
 *   memory    a file of saved memory, from which the next start continues; see memory.c. */
#pragma once

#include "daemon/vm/vm.h"

#define VM_METADATA_URI "urn:agentbox:box"
#define MEMORY_ENDING ".memory"
#define MEMORY_TAG "agentbox" /* of the internal snapshot in such a file */

/* backend.c: ends the VM at once, and removes its files in the run folder. */
int vm_end(const char *box_id, Error **error);

/* orphans.c */
void vm_clean(void);

/* machine.c */
Json *machine_plan(Box *box, Error **error);
int64_t machine_disk_size(Box *box);

/* domain.c */
char *domain_name(const char *box_id);
/* A file of the running VM's in the run folder: "link", "console", "bulk", "pid", "paused". */
char *domain_file(const char *box_id, const char *kind);
char *domain_xml(Box *box, Error **error);
/* As a host of another architecture would write it. */
char *domain_xml_for(Box *box, const char *architecture_name, Error **error);
/* Prints the document that holds root, and frees it. */
char *xml_finish(xmlNode *root);
xmlNode *xml_begin(const char *name);

/* disk.c */
const char *disk_top(Json *disk);
/* Makes a new, empty layer on disk's chain, and appends it. */
int disk_add_layer(Json *disk, Error **error);
/* Makes an empty qcow2 file of disk's size, on the layer `below` or on none, and returns its name. */
char *disk_new_file(Json *disk, const char *ending, const char *below, Error **error);
int disk_flush(const char *name, Error **error);
int disk_use_image(Box *box, Error **error);
/* For a box that is not running: mends and grows the disk, and shortens a long chain. */
int disk_maintain(Box *box, Error **error);

/* memory.c */
int vm_capture(Box *box, Json *disk, const char *folder, Error **error);
int vm_derive(Box *box, Json *disk, const char *folder, Error **error);
int vm_suspend(Box *box, Error **error);
/* A marker in the run folder tells the next daemon that this one left the VM paused. */
int vm_mark_paused(Box *box, Error **error);
/* Lets a paused VM run, on its real top layer. Its saved memory is stale from then on, and is dropped first.
 */
int vm_resume(Box *box, Error **error);
/* The same after a failure or a crash. It ends a VM that cannot safely go on. */
int vm_recover(Box *box, Error **error);

/* stall.c */
bool host_disk_is_full(void);

/* template.c */
/* Gives a box that has no disk yet the disk and memory of a template, if one fits its machine. */
bool template_use(Box *box);
/* For a memory file that its VM has left. Does nothing unless the file came from a template. */
void template_return_memory(const char *name);
void template_save(Box *box);
void template_discard(Box *box);

/* console.c: takes over the socket, and copies what comes into the box's log until the VM ends. */
void console_follow(Box *box, int fd);
void console_explain(Box *box, Buf *text);

/* virt.c: the only code that knows libvirt. For tasks. */
/* Starts a domain paused, and sets *machine_type to the versioned type that it got. */
int virt_create(const char *xml, char **machine_type, Error **error);
/* Makes sure that libvirt is running: it is libvirt that ends QEMU once the guest has powered off. */
int virt_attend(Error **error);
char *virt_live_xml(const char *box_id, Error **error);
int virt_pause(const char *box_id, Error **error);
/* Returns 1 if it was paused. */
int virt_resume(const char *box_id, Error **error);
int virt_destroy(const char *box_id, Error **error);
/* Makes the running domain write to the new layer at path, which freezes its present top. */
int virt_switch_layer(const char *box_id, const char *path, Error **error);
/* Takes an internal snapshot, which lands in the layer that the domain writes to. */
int virt_save_memory(const char *box_id, Error **error);
/* If that layer is a memory file, makes the domain write to the layer below it. */
int virt_leave_memory(const char *box_id, Error **error);
