/* The devices of a VM that lead to the daemon; daemon/vm/domain.c adds them. */
#include "guest/guest.h"

#include "proto/file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#define PORT_NAME "org.agentbox.0\n"
#define BULK_MEMORY "/sys/bus/pci/devices/0000:00:0a.0"
#define MIN_MEMORY_FOR_BULK (384 * MIB)

/* Opens the device in a folder of sysfs whose attribute has that text. */
static int open_device(const char *folder, const char *attribute, const char *text, int flags) {
    AUTO_STRV Strv names = {0};
    dir_list(folder, &names, NULL);
    for (size_t i = 0; i < names.count; i++) {
        AUTO_FREE char *label = strf("%s/%s/%s", folder, names.items[i], attribute);
        AUTO_FREE char *device = strf("/dev/%s", names.items[i]);
        AUTO_BUF Buf value = {0};
        if (file_read(label, 4 * KIB, &value, NULL) == 0 && streq(buf_text(&value), text))
            return open(device, flags | O_CLOEXEC);
    }
    return -1;
}

static int open_port(void) {
    return open_device("/sys/class/virtio-ports", "name", PORT_NAME, O_RDWR | O_NONBLOCK);
}

/* It needs no driver. Write-combined, because Arm allows no unaligned access otherwise. */
static char *map_bulk_memory(void) {
    AUTO_CLOSE int enable = open(BULK_MEMORY "/enable", O_WRONLY | O_CLOEXEC);
    AUTO_CLOSE int memory = open(BULK_MEMORY "/resource2_wc", O_RDWR | O_CLOEXEC);
    if (memory < 0 || fd_write_all(enable, "1", 1) < 0)
        return NULL;
    char *shared = mmap(NULL, MUX_BULK_HALF, PROT_READ | PROT_WRITE, MAP_SHARED, memory, 0);
    return shared == MAP_FAILED || madvise(shared, MUX_BULK_HALF, MADV_DONTFORK) < 0 ? NULL : shared;
}

int devices_attach(Mux *mux, Error **error) {
    /* The kernel learns the port's name from the host a moment after the driver loads. */
    int port = open_port();
    for (int tries = 0; port < 0 && tries < 3000; tries++, port = open_port())
        usleep(10000);
    if (port < 0)
        return error_set(error, "found no free virtio port named " PORT_NAME);
    /* With it come wide windows, whose pipes can hold 50 MiB. */
    if ((size_t)sysconf(_SC_PHYS_PAGES) * (size_t)sysconf(_SC_PAGESIZE) >= MIN_MEMORY_FOR_BULK)
        mux_set_bulk(mux, open_device("/sys/block", "serial", "bulk", O_RDONLY | O_DIRECT),
                     map_bulk_memory());
    mux_attach(mux, port);
    return 0;
}
