/* The "doctor" method: one table of what the host must provide. Each check tries the real thing where it can.
 */
#include "daemon/base/paths.h"
#include "daemon/base/process.h"
#include "daemon/build/nix.h"
#include "daemon/bwrap/launch.h"
#include "daemon/image/image.h"
#include "daemon/rpc/rpc.h"
#include "daemon/vm/vm.h"
#include "proto/file.h"

#include <pwd.h>
#include <sys/statvfs.h>
#include <unistd.h>

#if defined(__aarch64__)
#define QEMU_PROGRAM "qemu-system-aarch64"
#define QEMU_PACKAGE "qemu-system-arm"
#else
#define QEMU_PROGRAM "qemu-system-x86_64"
#define QEMU_PACKAGE "qemu-system-x86"
#endif

#define INSTALL "sudo apt-get install "

enum { PROBE_MS = 30000, ENOUGH_GIB = 10, LEAST_GIB = 2 };

/* A warning limits some boxes, or their speed; after a failure, the default kind of box cannot start. */
typedef enum Status { STATUS_OK, STATUS_WARN, STATUS_FAIL } Status;

typedef struct Finding {
    Buf detail, fix;
} Finding;

static Status found(Finding *finding, Status status, const char *detail, const char *fix) {
    buf_printf(&finding->detail, "%s", detail);
    buf_printf(&finding->fix, "%s", fix ? fix : "");
    return status;
}

/* Sets the detail to the first line of `program --version`, or to why there is none. */
static bool read_version(const char *program, Finding *finding) {
    AUTO_FREE char *path = program_find(program);
    AUTO_ERROR Error *error = NULL;
    AUTO_BUF Buf printed = {0};
    const Command command = {.argv = ARGV(program, "--version"), .output = &printed, .timeout_ms = PROBE_MS};
    if (!path)
        buf_printf(&finding->detail, "%s is not on PATH", program);
    else if (command_check(&command, &error) < 0)
        buf_printf(&finding->detail, "%s", error->message);
    else
        buf_add(&finding->detail, buf_text(&printed), strcspn(buf_text(&printed), "\n"));
    return path && !error;
}

static Status check_nix(Finding *finding) {
    if (!read_version("nix", finding))
        return found(finding, STATUS_FAIL, "", INSTALL "nix-bin");
    const char *upgrade = "install Nix " NIX_FOR_NIXOS " or later, from nixos.org/download or Debian 13";
    if (!nix_is_at_least(buf_text(&finding->detail), NIX_WITH_FLAKES))
        return found(finding, STATUS_FAIL, " has no flakes", upgrade);
    if (!nix_is_at_least(buf_text(&finding->detail), NIX_FOR_NIXOS))
        return found(finding, STATUS_WARN, " builds Debian boxes, but is too old for NixOS ones", upgrade);
    return STATUS_OK;
}

static Status check_libvirt(Finding *finding) {
    AUTO_JSON Json *about = json_object_new_object();
    AUTO_ERROR Error *error = NULL;
    if (virt_describe(about, &error) == 0) {
        buf_printf(&finding->detail, "libvirt %s at %s", json_str(about, "libvirt"), json_str(about, "uri"));
        return STATUS_OK;
    }
    if (getenv("AGENTBOX_LIBVIRT_URI"))
        return found(finding, STATUS_FAIL, error->message,
                     "correct or unset AGENTBOX_LIBVIRT_URI, then run `agentbox daemon stop`");
    if (geteuid() == 0 && !getpwnam("libvirt-qemu"))
        return found(finding, STATUS_FAIL, error->message,
                     INSTALL "libvirt-daemon libvirt-daemon-driver-qemu && sudo groupadd -f -r kvm && "
                             "sudo useradd -r -U libvirt-qemu");
    return found(finding, STATUS_FAIL, error->message,
                 INSTALL "libvirt-daemon libvirt-daemon-driver-qemu " QEMU_PACKAGE);
}

static Status check_kvm(Finding *finding) {
    const char *problem = vm_kvm_problem();
    if (!problem)
        return found(finding, STATUS_OK, "VMs run on KVM", NULL);
    buf_printf(&finding->detail, "%s, so VMs run in software (TCG), many times slower", problem);
    if (streq(problem, KVM_FORBIDDEN))
        return found(finding, STATUS_WARN, "",
                     "sudo usermod -aG kvm $USER, log in again, and `agentbox daemon stop`");
    return found(
        finding, STATUS_WARN, "",
        "turn virtualisation on in the firmware or, if this host is a VM, nested virtualisation on its host");
}

static Status check_namespaces(Finding *finding) {
    AUTO_ERROR Error *error = NULL;
    /* The helper needs capabilities in there, which AppArmor may deny even where bwrap itself starts. */
    const Command command = {.argv = ARGV("bwrap", "--unshare-all", "--unshare-user", "--uid", "0", "--gid",
                                          "0", "--cap-add", "ALL", "--ro-bind", "/", "/", "--proc", "/proc",
                                          "unshare", "--mount", "true"),
                             .timeout_ms = PROBE_MS};
    AUTO_FREE char *path = program_find("bwrap");
    if (!path)
        return found(finding, STATUS_WARN, "bwrap is not on PATH; only VM boxes work", INSTALL "bubblewrap");
    if (command_check(&command, &error) == 0)
        return found(finding, STATUS_OK, "bubblewrap can make them", NULL);
    const char *advice = namespace_advice(error->message);
    return found(finding, STATUS_WARN, error->message, advice ? advice : INSTALL "--reinstall bubblewrap");
}

/* The builder's own test, whose messages have the form "PROBLEM; run: FIX". */
static Status check_image(Finding *finding) {
    static const char separator[] = "; run: ";
    AUTO_ERROR Error *error = NULL;
    if (debian_image_check(&error) == 0)
        return found(finding, STATUS_OK, "mmdebstrap can build it as this user", NULL);
    char *fix = strstr(error->message, separator);
    if (fix)
        *fix = '\0';
    return found(finding, STATUS_WARN, error->message, fix ? fix + strlen(separator) : "see user-namespaces");
}

/* A folder that is not made yet gets the space of its nearest ancestor. */
static Status check_space(const char *folder, Finding *finding) {
    AUTO_FREE char *path = xstrdup(folder);
    struct statvfs space = {0};
    while (statvfs(path, &space) < 0 && !streq(path, "/")) {
        AUTO_FREE char *child = path;
        path = path_parent(child);
    }
    double free_gib = (double)space.f_bavail * (double)space.f_frsize / (1024.0 * MIB);
    buf_printf(&finding->detail, "%.1f GiB free for %s", free_gib, folder);
    if (free_gib >= ENOUGH_GIB)
        return STATUS_OK;
    buf_printf(&finding->fix, "run `agentbox gc`, or make room there: %d GiB are advised", ENOUGH_GIB);
    return free_gib < LEAST_GIB ? STATUS_FAIL : STATUS_WARN;
}

static Status check_state_space(Finding *finding) {
    return check_space(paths.state, finding);
}

static Status check_cache_space(Finding *finding) {
    return check_space(paths.cache, finding);
}

/* A row has either a function, or a program that need only run and the package that holds it. */
static const struct Check {
    const char *name;
    Status (*run)(Finding *finding);
    const char *program, *package;
} checks[] = {
    {"nix", check_nix},
    {"libvirt", check_libvirt},
    {"qemu", .program = QEMU_PROGRAM, .package = QEMU_PACKAGE},
    {"qemu-img", .program = "qemu-img", .package = "qemu-utils"},
    {"git", .program = "git", .package = "git"},
    {"kvm", check_kvm},
    {"user-namespaces", check_namespaces},
    {"debian-image", check_image},
    {"state-space", check_state_space},
    {"cache-space", check_cache_space},
};

static Status run_check(const struct Check *check, Finding *finding) {
    if (check->run)
        return check->run(finding);
    if (read_version(check->program, finding))
        return STATUS_OK;
    buf_printf(&finding->fix, INSTALL "%s", check->package);
    return STATUS_FAIL;
}

static int doctor_run(Call *call, UNUSED Error **error) {
    static const char *const words[] = {"ok", "warn", "fail"};
    bool ok = true;
    for (size_t i = 0; i < COUNT(checks); i++) {
        Finding finding = {0};
        Status status = run_check(&checks[i], &finding);
        Json *row =
            JSON_OBJECT("name", checks[i].name, "status", words[status], "detail", buf_text(&finding.detail));
        json_set_str(row, "fix", finding.fix.length ? finding.fix.data : NULL);
        json_append(json_ensure_array(call->result, "checks"), row);
        ok &= status != STATUS_FAIL;
        buf_clear(&finding.detail);
        buf_clear(&finding.fix);
    }
    json_set_bool(call->result, "ok", ok);
    return 0;
}

RPC_METHOD(doctor_method) = {"doctor", "", doctor_run};
