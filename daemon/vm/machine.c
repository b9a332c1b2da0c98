/* From a manifest and this host to the hardware of a cold boot. */
#include "daemon/vm/private.h"

#include "daemon/base/io.h"
#include "daemon/base/paths.h"
#include "daemon/box/store.h"
#include "proto/file.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/kvm.h>
#include <sched.h>
#include <sys/ioctl.h>
#include <sys/statvfs.h>
#include <unistd.h>
#if defined(__x86_64__)
#include <cpuid.h>
#endif

enum { DEFAULT_CORES = 4, DEFAULT_MEMORY_MIB = 8192, DEFAULT_DISK_MIB = 50000, SMALLEST_DISK_MIB = 4096 };

const char *vm_kvm_problem(void) {
#if defined(__x86_64__)
    /* Some nested hosts have a /dev/kvm under which a stock kernel hangs. */
    unsigned a, b, vmx = 0, svm = 0, d;
    __get_cpuid(1, &a, &b, &vmx, &d);
    __get_cpuid(0x80000001, &a, &b, &svm, &d);
    if (!(vmx & 1U << 5) && !(svm & 1U << 2))
        return "the CPU shows neither vmx nor svm";
#endif
    AUTO_CLOSE int kvm = open("/dev/kvm", O_RDWR | O_CLOEXEC);
    if (kvm < 0)
        return errno == EACCES ? KVM_FORBIDDEN : "there is no /dev/kvm";
    return ioctl(kvm, KVM_GET_API_VERSION, 0) == KVM_API_VERSION ? NULL : "/dev/kvm does not answer";
}

static const char *choose_accel(Box *box, Error **error) {
    const char *wanted = json_str(box_setting(box, "vm.accel"), NULL);
    const char *problem = streq(wanted, "tcg") ? NULL : vm_kvm_problem();
    if (problem && streq(wanted, "kvm")) {
        error_set(error, "vm.accel is \"kvm\", but %s; see `agentbox doctor`", problem);
        return NULL;
    }
    return problem || streq(wanted, "tcg") ? "tcg" : "kvm";
}

int64_t machine_disk_size(Box *box) {
    struct statvfs space;
    int64_t size = json_int(box_disk(box), "sizeMiB", DEFAULT_DISK_MIB);
    /* By the file system's size, not its free space, so that the answer stays the same and templates fit. */
    if (!json_get(box_disk(box), "sizeMiB") && statvfs(paths.state, &space) == 0)
        size = SMALLER(size, LARGER((int64_t)(space.f_blocks * space.f_frsize / MIB / 2), SMALLEST_DISK_MIB));
    return json_int(box_setting(box, "vm.diskSize"), NULL, size);
}

/* The helper's own bytes are its disk, so a new release reaches old boxes without a new image. */
static int store_helper(void *name, Error **error) {
    AUTO_BUF Buf program = {0};
    if (file_read(paths.guest, 256 * MIB, &program, error) < 0)
        return -1;
    size_t padding = 4 * KIB - program.length % (4 * KIB);
    memset(buf_reserve(&program, padding), 0, padding);
    buf_commit(&program, padding);
    AUTO_FREE char *hash = sha256_hex(program.data, program.length);
    *(char **)name = strf("%.16s.helper", hash);
    AUTO_FREE char *path = store_path(*(char **)name);
    return file_exists(path) ? 0 : file_store(path, program.data, program.length, 0400, error);
}

static char *command_line(Json *boot, const char *accel) {
    AUTO_STRV Strv words = {0};
#if defined(__x86_64__)
    strv_add(&words, "console=ttyS0");
#else
    strv_add(&words, "console=ttyAMA0");
#endif
    /* With on_reboot=destroy, a panic ends QEMU at once. */
    strv_add(&words, "panic=-1");
    /* Under emulation, fixed addresses let translated code be reused, and the guest's hardening against its
     * own users protects nothing that matters here: its user has sudo. */
    if (streq(accel, "tcg"))
        strv_add(&words, "norandmaps", "mitigations=off", "rodata=off", "init_on_alloc=0", "no_timer_check",
                 "tsc=reliable", "rcupdate.rcu_expedited=1", "cryptomgr.notests", "hardened_usercopy=off",
                 "cgroup.memory=nokmem,nosocket");
    json_strv(boot, "cmdline", &words);
    return strv_join(&words, " ");
}

Json *machine_plan(Box *box, Error **error) {
    AUTO_FREE char *helper = NULL;
    const char *accel = choose_accel(box, error);
    if (!accel || task_offload(store_helper, &helper, error) < 0)
        return NULL;
    cpu_set_t usable;
    int cores = sched_getaffinity(0, sizeof(usable), &usable) == 0 ? CPU_COUNT(&usable) : DEFAULT_CORES;
    int64_t host_memory = (int64_t)((size_t)sysconf(_SC_PHYS_PAGES) * (size_t)sysconf(_SC_PAGESIZE) / MIB);
    int64_t memory = json_int(box_setting(box, "vm.memorySize"), NULL,
                              SMALLER(DEFAULT_MEMORY_MIB, host_memory / 2 / 128 * 128));
    if (memory > host_memory)
        progress_notice(&box->progress, "vm.memorySize is %lld MiB, but this host has only %lld MiB",
                        (long long)memory, (long long)host_memory);

    Json *image = json_get(box_disk(box), "image"),
         *boot = image ? image : json_get(box_manifest(box), "boot");
    if (!json_str(boot, "kernel") || !json_str(boot, "initrd")) {
        error_set(error, "the flake's manifest names no kernel and initrd");
        return NULL;
    }
    AUTO_FREE char *cmdline = command_line(boot, accel);
    Json *machine = JSON_OBJECT("accel", accel, "helper", helper, "cmdline", cmdline);
    json_set_int(machine, "cores",
                 json_int(box_setting(box, "vm.cores"), NULL, SMALLER(DEFAULT_CORES, cores)));
    json_set_int(machine, "memoryMiB", memory);
    json_set_bool(machine, "bulkDisk", true);
    /* Under KVM the guest would map it with other caching than the host, which not every CPU keeps coherent.
     */
    json_set_bool(machine, "bulkMemory", streq(accel, "tcg"));
    json_share(machine, boot, "kernel");
    json_share(machine, boot, "initrd");
    json_share(machine, boot, "storeImage");
    /* So that a snapshot keeps the store paths above alive. */
    if (!image)
        json_share(machine, json_get(box->record, "config"), "root");
    return machine;
}
